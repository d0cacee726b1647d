// Descriptions of lists of tags. In a preview, NO_TAGS stands for an empty list, and null for an unlabelled sample.

export const NO_TAGS = "(no tags)";

export const formatTags = (tags) => (tags.length ? tags.join(", ") : NO_TAGS);

// Returns a phrase such as "Add cow; remove sheep".
export function describeTagChange(oldTags, newTags) {
  const [before, after] = [oldTags, newTags].map((tags) => new Set(tags).difference(new Set([NO_TAGS])));
  const changes = { add: [...after.difference(before)], remove: [...before.difference(after)] };
  const phrases = Object.entries(changes).flatMap(([verb, tags]) => (tags.length ? `${verb} ${formatTags(tags)}` : []));
  return phrases.join("; ").replace(/^./, (letter) => letter.toUpperCase()) || "Keep the tags";
}
