// Puts the guides for a symptom, and the explanations of an error, above Sphinx's own results.
(() => {
  function element(tag, properties, ...children) {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  }

  function show(id, heading, tag, hits) {
    const pages = hits.map(({ address }) => address.split("#")[0]);
    const items = hits
      .filter((_, i) => pages.indexOf(pages[i]) === i)
      .map(({ address, title, text }) =>
        element("li", {}, element("a", { href: address }, title), element(tag, {}, text)),
      );
    if (!items.length) return;
    const list = element("ul", {}, ...items);
    // Or Sphinx would mark every word of a traceback on the page that opens.
    list.addEventListener("click", () => localStorage.removeItem("sphinx_highlight_terms"));
    const section = element("section", { id }, element("h2", {}, heading), list);
    document.getElementById("search-results").before(section);
  }

  const sent = new URLSearchParams(location.search).get("q") ?? "";
  const entered = sessionStorage.getItem("edgewise-query");
  const query = sent && entered?.endsWith(sent) ? entered : sent;
  const index = JSON.parse(document.getElementById("search-answers").textContent);
  const { whole, partial } = matchErrors(query, index);
  const isError = whole.length > 0 || /\w(Error|Warning):|Traceback \(/.test(query);
  show("symptom-matches", "Guides for this symptom", "p", isError ? [] : matchSymptoms(query, index));
  show("error-matches", "Where this error is explained", "samp", [...whole, ...partial]);
})();
