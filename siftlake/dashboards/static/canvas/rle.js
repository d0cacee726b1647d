// COCO's column-major run-length encoding. A decoded mask is a Map from each non-empty column's x to the ascending y
// values at which that column enters or leaves the object.

// Decodes compressed counts: groups of five bits with a continuation bit, stored as differences after the third count.
function decompressCounts(text) {
  const counts = [];
  let [value, weight] = [0, 1];
  for (const character of text) {
    const bits = character.charCodeAt(0) - 48;
    value += (bits & 0x1f) * weight;
    weight *= 32;
    if (bits & 0x20) continue;
    if (bits & 0x10) value -= weight;
    counts.push(value + (counts.length > 2 ? counts.at(-2) : 0));
    [value, weight] = [0, 1];
  }
  return counts;
}

export function decodeColumns({ size: [height], counts }) {
  const columns = new Map();
  let offset = 0;
  (typeof counts === "string" ? decompressCounts(counts) : counts).forEach((count, index) => {
    const end = offset + count;
    for (let x = Math.floor(offset / height); index % 2 && x * height < end; x++) {
      if (!columns.has(x)) columns.set(x, []);
      columns.get(x).push(Math.max(0, offset - x * height), Math.min(height, end - x * height));
    }
    offset = end;
  });
  return columns;
}

// Returns uncompressed RLE. The keys of `columns` must be in ascending order.
export function encodeColumns(columns, [height, width]) {
  const offsets = [];
  for (const [x, ys] of columns) {
    for (const y of ys) {
      if (offsets.at(-1) === x * height + y) offsets.pop();
      else offsets.push(x * height + y);
    }
  }
  if (offsets.at(-1) !== width * height) offsets.push(width * height);
  return { size: [height, width], counts: offsets.map((offset, index) => offset - (offsets[index - 1] ?? 0)) };
}

// Returns the boundary as closed rings of flat coordinates, to be filled by the even-odd rule.
export function traceRings(columns) {
  const neighbours = new Map(); // "x,y" -> the other ends of its unvisited edges
  const addEdge = (start, end) => {
    neighbours.set(start, [...(neighbours.get(start) ?? []), end]);
    neighbours.set(end, [...(neighbours.get(end) ?? []), start]);
  };
  for (const [x, ys] of columns) for (const y of ys) addEdge(`${x},${y}`, `${x + 1},${y}`);
  for (const x of new Set([...columns.keys()].flatMap((column) => [column, column + 1]))) {
    const ys = [...(columns.get(x - 1) ?? []), ...(columns.get(x) ?? [])].sort((a, b) => a - b);
    for (let index = 0; index < ys.length; index += 2) {
      if (ys[index] < ys[index + 1]) addEdge(`${x},${ys[index]}`, `${x},${ys[index + 1]}`);
    }
  }
  const rings = [];
  for (let vertex of neighbours.keys()) {
    const ring = [];
    while (neighbours.get(vertex).length) {
      ring.push(...vertex.split(",").map(Number));
      const next = neighbours.get(vertex).pop();
      neighbours.get(next).splice(neighbours.get(next).indexOf(vertex), 1);
      vertex = next;
    }
    if (ring.length) rings.push(ring);
  }
  return rings;
}
