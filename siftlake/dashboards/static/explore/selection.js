// A set of sample ids that the user chose. Only `replace` and `setSelected` change it; a change of filters never does.
export class Selection {
  ids = new Set();
  #listeners = [];

  subscribe(listener) {
    this.#listeners.push(listener);
  }

  replace(ids) {
    this.ids = new Set(ids);
    for (const listener of this.#listeners) listener();
  }

  setSelected(ids, isSelected) {
    this.replace(isSelected ? this.ids.union(new Set(ids)) : this.ids.difference(new Set(ids)));
  }
}
