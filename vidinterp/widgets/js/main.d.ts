// The types of main.js, for the modules that tsc checks.
import type { Session } from "./sharing.js";

export function render(options: { model: object; el: Element; session?: Session }): () => void;
