// One widget's model, synchronized over the WebSocket of a Jupyter kernel, which it reconnects.

const KERNEL_PROTOCOL = "v1.kernel.websocket.jupyter.org";
const RECONNECT_DELAY_MS = 1000;
const OFFSET_BYTES = 8;

/**
 * Why the page has no kernel. Only "unreachable" can end without a reload.
 * @typedef {"unreachable" | "forbidden" | "stopped"} DisconnectReason
 */

/**
 * @typedef {object} KernelContent The fields that are read, of `status` and `comm_msg` messages.
 * @property {string} [execution_state]
 * @property {string} [comm_id]
 * @property {{method: string, state?: object, content?: object}} [data]
 */

const createMessageId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/**
 * Encode a message as its count of offsets, the offsets, and the parts that they delimit.
 * @param {string[]} texts The channel, header, parent header, metadata and content.
 * @returns {Uint8Array<ArrayBuffer>} Not a Blob, which the browser would send asynchronously.
 */
function encodeKernelMessage(texts) {
  const parts = texts.map((text) => new TextEncoder().encode(text));
  const offsets = [OFFSET_BYTES * (parts.length + 2)];
  for (const part of parts) offsets.push(offsets[offsets.length - 1] + part.length);
  const bytes = new Uint8Array(offsets[parts.length]);
  bytes.set(new Uint8Array(BigUint64Array.from([offsets.length, ...offsets], BigInt).buffer));
  for (const [index, part] of parts.entries()) bytes.set(part, offsets[index]);
  return bytes;
}

/**
 * @param {ArrayBuffer} bytes
 * @returns {{content: KernelContent, buffers: DataView[]}}
 */
function decodeKernelMessage(bytes) {
  const view = new DataView(bytes);
  /** @param {number} index */
  const readInteger = (index) => Number(view.getBigUint64(OFFSET_BYTES * index, true));
  const parts = Array.from({ length: readInteger(0) - 1 }, (_, index) => {
    const start = readInteger(index + 1);
    return new DataView(bytes, start, readInteger(index + 2) - start);
  });
  return { content: JSON.parse(new TextDecoder().decode(parts[4])), buffers: parts.slice(5) };
}

/**
 * Has the methods and events of anywidget's model that `Link` uses. It also emits "connect" once,
 * then "disconnect" with a `DisconnectReason`, and "reconnect". While disconnected it sends nothing.
 */
export class KernelModel {
  /** @type {Record<string, unknown> | null} */
  #state = null;
  /** @type {Map<string, Set<(...args: unknown[]) => void>>} */
  #listeners = new Map();
  /** @type {WebSocket | null} */
  #socket = null;
  #isSynchronized = false;
  #kernelUrl;
  #modelId;

  /**
   * @param {string} kernelId
   * @param {string} modelId
   */
  constructor(kernelId, modelId) {
    this.#kernelUrl = `/api/kernels/${kernelId}`;
    this.#modelId = modelId;
    this.#connect();
  }

  /** @param {string} name */
  get(name) {
    return this.#state?.[name];
  }

  /**
   * @param {string} event
   * @param {(...args: unknown[]) => void} listener
   */
  on(event, listener) {
    this.#listeners.set(event, (this.#listeners.get(event) ?? new Set()).add(listener));
  }

  /**
   * @param {string} event
   * @param {(...args: unknown[]) => void} listener
   */
  off(event, listener) {
    this.#listeners.get(event)?.delete(listener);
  }

  /** @param {object} content */
  send(content) {
    if (this.#isSynchronized) this.#sendData({ method: "custom", content });
  }

  /** Close the connection, and do not reconnect. */
  close() {
    if (this.#socket) this.#socket.onclose = null;
    this.#socket?.close();
    this.#isSynchronized = false;
  }

  #connect() {
    const origin = location.origin.replace("http", "ws");
    const url = `${origin}${this.#kernelUrl}/channels?session_id=${createMessageId()}`;
    this.#socket = Object.assign(new WebSocket(url, KERNEL_PROTOCOL), {
      binaryType: "arraybuffer",
    });
    this.#socket.onopen = () => this.#sendData({ method: "request_state" });
    this.#socket.onmessage = ({ data }) => this.#receiveMessage(decodeKernelMessage(data));
    this.#socket.onclose = () => this.#reconnect();
  }

  async #reconnect() {
    this.#isSynchronized = false;
    const response = await fetch(this.#kernelUrl, { cache: "no-store" }).catch(() => null);
    if (response?.status === 403) return this.#emit("disconnect", "forbidden");
    if (response?.status === 404) return this.#emit("disconnect", "stopped");
    this.#emit("disconnect", "unreachable");
    setTimeout(() => (response?.ok ? this.#connect() : this.#reconnect()), RECONNECT_DELAY_MS);
  }

  /** @param {object} data */
  #sendData(data) {
    const header = {
      msg_id: createMessageId(),
      msg_type: "comm_msg",
      session: this.#modelId,
      username: "",
      date: new Date().toISOString(),
      version: "5.3",
    };
    const parts = [header, {}, {}, { comm_id: this.#modelId, data }];
    this.#socket?.send(encodeKernelMessage(["shell", ...parts.map((p) => JSON.stringify(p))]));
  }

  /** @param {{content: KernelContent, buffers: DataView[]}} message */
  #receiveMessage({ content: { execution_state: status, comm_id: modelId, data }, buffers }) {
    if (status === "restarting" || status === "dead") {
      this.close();
      this.#emit("disconnect", "stopped");
    } else if (modelId === this.#modelId && data?.method === "update" && data.state) {
      this.#updateState(data.state);
    } else if (modelId === this.#modelId && data?.method === "custom") {
      this.#emit("msg:custom", data.content, buffers);
    }
  }

  /** @param {object} values */
  #updateState(values) {
    const previous = this.#state;
    // Only the reply to "request_state" has every trait.
    const isFirstUpdate = !this.#isSynchronized && "_model_name" in values;
    if (!isFirstUpdate && !this.#isSynchronized) return;
    const changes = Object.entries(values).filter(
      ([name, value]) => JSON.stringify(previous?.[name]) !== JSON.stringify(value),
    );
    this.#state = { ...previous, ...Object.fromEntries(changes) };
    for (const [name] of changes) this.#emit(`change:${name}`);
    this.#isSynchronized = true;
    if (isFirstUpdate) this.#emit(previous ? "reconnect" : "connect");
  }

  /**
   * @param {string} event
   * @param {unknown[]} args
   */
  #emit(event, ...args) {
    for (const listener of [...(this.#listeners.get(event) ?? [])]) listener(...args);
  }
}
