// Finds the front page's cards for a query in plain words. Stemmer and stopwords are Sphinx's.
const matchSymptoms = (() => {
  const stemmer = new Stemmer();
  // A reader may add these to any symptom.
  const FRAMEWORKS = new Set(["jax", "pytorch", "torch"]);

  function stems(text) {
    const words = text.toLowerCase().replaceAll("’", "'").match(/[a-z0-9]+('[a-z]+)?/g) ?? [];
    return [...new Set(words.filter((w) => !stopwords.has(w)).map((w) => stemmer.stemWord(w)))];
  }

  // A card matches if it has every word of the query, or the query has every word of its title.
  return (text, { symptoms }) => {
    const asked = stems(text);
    const needed = asked.filter((word) => !FRAMEWORKS.has(word));
    const shareAsked = (known) => known.filter((word) => asked.includes(word)).length / known.length;
    return symptoms
      .map((card) => {
        const known = stems(`${card.title} ${card.text}`);
        const hasQuery = needed.length > 0 && needed.every((word) => known.includes(word));
        return { ...card, hasQuery, ofTitle: shareAsked(stems(card.title)), ofCard: shareAsked(known) };
      })
      .filter(({ hasQuery, ofTitle }) => hasQuery || ofTitle === 1)
      .sort((a, b) => b.hasQuery - a.hasQuery || b.ofTitle - a.ofTitle || b.ofCard - a.ofCard);
  };
})();
