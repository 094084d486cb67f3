// The line to Python: its state coming in, and the viewer's actions going out.

const PATIENCE_MS = 20000;

/**
 * Actions go out one at a time, in order. One that is still waiting is replaced by a newer one
 * with the same key, so a dragged slider never builds up a backlog.
 */
export class Link extends EventTarget {
  viewer = Math.random().toString(36).slice(2);
  waiting = new Map();
  running = null;
  serial = 0;

  constructor(model, signal) {
    super();
    Object.assign(this, { model, signal });
    this.onMessage("done", ({ id, result, error }) => {
      if (id !== this.running) return;
      if (error === undefined) this.current.resolve?.(result);
      else this.current.reject?.(new Error(error));
      this.advance();
    });
    this.listen("reconnect", () => {
      if (this.running !== null) this.model.send({ ...this.current.message, retry: true });
      this.dispatchEvent(new Event("online"));
    });
    this.listen("disconnect", (detail) =>
      this.dispatchEvent(new CustomEvent("offline", { detail })),
    );
    const warnIfUnanswered = (event) => {
      const promises = [...this.waiting.values()].map(([, , promise]) => promise);
      if ([this.current, ...promises].some((promise) => promise?.resolve)) event.preventDefault();
    };
    addEventListener("beforeunload", warnIfUnanswered, { signal });
    signal.addEventListener("abort", () => clearTimeout(this.timer));
  }

  get(name) {
    return this.model.get(name);
  }

  /** Call `draw(value)` now, and whenever Python changes this part of the state. */
  watch(name, draw) {
    const update = () => draw(this.get(name));
    this.listen(`change:${name}`, update);
    update();
  }

  onMessage(type, handle) {
    this.listen("msg:custom", (message, buffers) => {
      if (message.type === type && [this.viewer, null].includes(message.viewer))
        handle(message, buffers);
    });
  }

  listen(event, handle) {
    this.model.on(event, handle);
    this.signal.addEventListener("abort", () => this.model.off(event, handle));
  }

  /** Send at once, past the queue, expecting no receipt. */
  tell(action, args, id = null) {
    const message = { action, args, id, viewer: this.viewer };
    this.model.send(message);
    return message;
  }

  ask(action, args = {}, key = Symbol(), promise = null) {
    this.waiting.delete(key);
    this.waiting.set(key, [action, args, promise]);
    if (this.running === null) this.advance();
  }

  /** Queue an action, and resolve to its result. Python runs it once, even after a reconnection. */
  request(action, args = {}) {
    return new Promise((resolve, reject) => this.ask(action, args, Symbol(), { resolve, reject }));
  }

  /** Whether a change to a control has yet to be answered. */
  get editing() {
    return (
      this.action === "control" ||
      [...this.waiting.values()].some(([action]) => action === "control")
    );
  }

  advance() {
    clearTimeout(this.timer);
    const [next] = this.waiting;
    const wasEditing = this.action === "control";
    this.running = next ? ++this.serial : null;
    this.action = next?.[1][0];
    this.current = null;
    if (wasEditing) this.dispatchEvent(new Event("settled"));
    if (next) {
      this.waiting.delete(next[0]);
      this.timer = setTimeout(() => this.dispatchEvent(new Event("silent")), PATIENCE_MS);
      const [action, args, promise] = next[1];
      this.current = { ...promise, message: this.tell(action, args, this.running) };
    }
    this.dispatchEvent(new Event(next ? "busy" : "idle"));
  }
}
