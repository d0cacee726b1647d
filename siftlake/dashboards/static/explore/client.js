// The client of the routes in explore_routes.py.
import { buildUrl, fetchJson } from "../api.js";

export const PAGE_SIZE = 96;
const MAX_INLINE_ID_COUNT = 40;

// `body` is a file, or a value to send as JSON.
export function postExplore({ dataset, label_set }, route, body) {
  const options = { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body) };
  return fetchJson(buildUrl(`explore/${route}`, { dataset, label_set }), options);
}

// Resolves to a reference of services/id_lists.py.
export async function createIdListReference(scope, ids) {
  return ids.length <= MAX_INLINE_ID_COUNT ? ids.join(",") : postExplore(scope, "id-list", ids);
}

// `query` has the `unit` and the `models` whose rows the ids name.
export async function resolveIdListReference(scope, subset, query) {
  return subset.startsWith("@") ? postExplore(scope, "ids", { query: { ...query, subset } }) : subset.split(",");
}
