// The ordered samples or objects of a query or a gallery, as of one version of the lake. It never gains one.
import { PAGE_SIZE, postExplore } from "./client.js";

export class Result {
  #scope;
  #idsRequest;
  loadedCount = PAGE_SIZE;

  // `fields` has `version`, `count`, the first `ids`, and one page of `previews`. `query` supplies the other ids.
  constructor(scope, fields, query = null) {
    this.#scope = scope;
    Object.assign(this, fields, { query });
  }

  get unit() {
    return this.query?.unit ?? "sample";
  }

  get hasAllIds() {
    return this.ids.length === this.count;
  }

  // Rejects with an error that has `isOutdated` if the query now selects other samples.
  loadAllIds() {
    if (this.hasAllIds) return Promise.resolve(this.ids);
    this.#idsRequest ??= postExplore(this.#scope, "ids", { query: this.query })
      .then((ids) => {
        if (ids.length === this.count && this.ids.every((id, index) => id === ids[index])) return (this.ids = ids);
        throw Object.assign(Error(`The matching ${this.unit}s have changed, so the grid was reloaded.`), {
          isOutdated: true,
        });
      })
      .finally(() => (this.#idsRequest = null));
    return this.#idsRequest;
  }

  async loadPreviews(start, end) {
    const ids = end > this.ids.length ? await this.loadAllIds() : this.ids;
    return postExplore(this.#scope, "previews", { ids: ids.slice(start, end), query: this.query });
  }

  // Extends `previews` to the first `count` samples, so that a reloaded grid keeps its scroll position.
  async preload(count) {
    const pages = [];
    for (; this.loadedCount < Math.min(count, this.ids.length); this.loadedCount += PAGE_SIZE) {
      pages.push(this.loadPreviews(this.loadedCount, this.loadedCount + PAGE_SIZE));
    }
    this.previews = this.previews.concat(...(await Promise.all(pages)));
  }
}
