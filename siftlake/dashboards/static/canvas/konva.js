// The vendored Konva build is a UMD script, which defines a global when it is imported as a module.
import "../vendor/konva/konva.min.js";

export default globalThis.Konva;
