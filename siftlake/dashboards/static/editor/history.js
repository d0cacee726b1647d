// Undo and redo over immutable values.

const MAX_UNDO_STEPS = 200;

export class History {
  #past = [];
  #future = [];
  #mergeKey;

  constructor(present) {
    this.present = present;
  }

  get canUndo() {
    return this.#past.length > 0;
  }

  get canRedo() {
    return this.#future.length > 0;
  }

  // Consecutive values with the same `mergeKey` are one undo step.
  push(value, mergeKey) {
    if (!mergeKey || mergeKey !== this.#mergeKey) this.#past = [...this.#past, this.present].slice(-MAX_UNDO_STEPS);
    this.#future = [];
    this.#mergeKey = mergeKey;
    this.present = value;
  }

  undo() {
    this.#step(this.#past, this.#future);
  }

  redo() {
    this.#step(this.#future, this.#past);
  }

  #step(source, destination) {
    if (!source.length) return;
    destination.push(this.present);
    this.present = source.pop();
    this.#mergeKey = undefined;
  }
}
