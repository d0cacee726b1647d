// Reading from the server's routes. All writes go through writes.js.

export const buildUrl = (route, parameters) => `/lake/${route}?${new URLSearchParams(parameters)}`;
export const getThumbnailUrl = (sample) => buildUrl("thumbnail", { hash: sample.content_hash });
export const getImageUrl = (sample) => buildUrl("image", { hash: sample.content_hash });

// `bounds` is [left, top, right, bottom] in image pixels. The route takes fractions of the image's size.
export function getCropUrl({ content_hash: hash, width, height }, [left, top, right, bottom]) {
  const fractions = { left: left / width, top: top / height, right: right / width, bottom: bottom / height };
  return buildUrl("crop", { hash, ...fractions });
}

export async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => Promise.reject(Error("The server cannot be reached.")));
  const body = await response.json().catch(() => undefined);
  if (!response.ok || body === undefined) throw Error(body?.error ?? `The server returned status ${response.status}.`);
  return body;
}
