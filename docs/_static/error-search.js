// Sphinx's search needs every word of a query to be on the page. A pasted error has the reader's
// own shapes, names and paths in it, so this matches it loosely, by pairs of neighbouring words.
(() => {
  const SHARE_NEEDED = 0.6;
  // No more than this many pairs count as the whole: long messages end in hints that vary.
  const ENOUGH_PAIRS = 10;

  function pairs(text) {
    const words = text.toLowerCase().match(/[a-z]+/g) ?? [];
    return new Set(words.slice(1).map((word, i) => `${words[i]} ${word}`));
  }

  function bestOfEachPage(query, entries) {
    const asked = pairs(query);
    const countAsked = (known) => [...known].filter((pair) => asked.has(pair)).length;
    const matches = entries
      .map((entry) => {
        const known = pairs(entry.message);
        const whole = Math.min(asked.size, known.size, ENOUGH_PAIRS);
        // Later lines hold values, which say nothing about the kind of error.
        const rank = countAsked(pairs(entry.message.split("\n")[0]));
        return { ...entry, shared: countAsked(known), whole, rank };
      })
      .filter(({ shared, whole }) => shared > 0 && shared >= SHARE_NEEDED * whole)
      .sort((a, b) => b.rank - a.rank);
    return matches.filter((match, i) => matches.findIndex((m) => m.title === match.title) === i);
  }

  function element(tag, properties, ...children) {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  }

  const query = new URLSearchParams(location.search).get("q") ?? "";
  const entries = JSON.parse(document.getElementById("error-messages").textContent);
  const items = bestOfEachPage(query, entries).map(({ address, title, message }) =>
    element("li", {}, element("a", { href: address }, title), element("samp", {}, message)),
  );
  if (items.length) {
    const heading = element("h2", {}, "Guides that show this error");
    const section = element("section", { id: "error-matches" }, heading, element("ul", {}, ...items));
    document.getElementById("search-results").before(section);
  }
})();
