// A host refuses an address as long as a whole traceback. So the address gets only the end of a
// query, and search-page.js reads all of it from storage.
document.addEventListener("formdata", ({ formData }) => {
  const LONGEST = 500;
  const query = formData.get("q");
  if (query === null) return;
  sessionStorage.setItem("edgewise-query", query);
  formData.set("q", [...query].slice(-LONGEST).join(""));
});
