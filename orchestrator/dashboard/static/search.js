// Matching what was typed into a filter. Its words are matched apart, in any order and case.

const wordsOf = (filter) => (filter ?? "").toLowerCase().split(/\s+/).filter(Boolean);

export const hasEveryWord = (text, filter) =>
  wordsOf(filter).every((word) => text.toLowerCase().includes(word));

/** An empty filter matches everything. */
export function hasAnyWord(text, filter) {
  const words = wordsOf(filter);
  return !words.length || words.some((word) => text.toLowerCase().includes(word));
}
