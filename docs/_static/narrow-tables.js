// A table that is wider than the screen becomes a list of rows, in which each cell has its heading.
addEventListener("DOMContentLoaded", () => {
  const tables = [...document.querySelectorAll("article table.table")];
  for (const table of tables) {
    const headings = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll("tbody td")) {
      cell.dataset.heading = headings[cell.cellIndex] ?? "";
    }
  }

  function fit() {
    for (const table of tables) {
      table.classList.remove("stacked");
      const room = table.closest("section, article").clientWidth;
      table.classList.toggle("stacked", table.scrollWidth > room + 1);
    }
  }

  fit();
  addEventListener("load", fit);
  addEventListener("resize", fit);
});
