// The browser's store of frames: JPEG files for a wide window, decoded bitmaps for a narrow one.

/** Emits "arrived" when files come in, and "decoded" when one can be painted. */
export class Pictures extends EventTarget {
  files = new Map();
  bitmaps = new Map();
  asked = new Set();

  constructor(link, size, capacity) {
    super();
    Object.assign(this, { link, size, capacity });
    link.onMessage(size, (message, buffers) => this.receive(message, buffers));
    // Requests and replies are lost while the connection is down.
    link.addEventListener("online", () => this.asked.size && this.ask([...this.asked]));
    link.signal.addEventListener("abort", () => this.reset({}));
  }

  reset({ key, playable }) {
    Object.assign(this, { key, playable });
    this.decode([]);
    this.files.clear();
    this.asked.clear();
  }

  /**
   * Ask for the missing ones of `frames`, in place of any earlier request. The request waits
   * until one of the `urgent` frames needs it, so that steady stepping sends few.
   */
  want(frames, urgent = frames) {
    if (!this.playable) return;
    for (const frame of frames) if (this.files.has(frame)) this.keep(frame, this.files.get(frame));
    const needed = (frame) => !this.files.has(frame) && !this.asked.has(frame);
    if (!urgent.some(needed)) return;
    this.ask(frames.filter((frame) => !this.files.has(frame)));
  }

  cancel() {
    if (this.asked.size) this.ask([]);
  }

  ask(frames) {
    this.asked = new Set(frames);
    this.link.tell("want", { kind: this.size, key: this.key, frames });
  }

  /** A Map keeps its order of insertion, so the first key is the least recently wanted. */
  keep(frame, files) {
    this.files.delete(frame);
    this.files.set(frame, files);
    if (this.files.size > this.capacity) this.files.delete(this.files.keys().next().value);
  }

  receive({ key, frames }, buffers) {
    if (key !== this.key) return;
    frames.forEach((frame, i) => {
      const present = buffers.slice(2 * i, 2 * i + 2).filter((buffer) => buffer.byteLength);
      this.keep(frame, present);
      this.asked.delete(frame);
    });
    this.dispatchEvent(new CustomEvent("arrived", { detail: frames }));
  }

  /** Hold bitmaps of these frames and of no others. */
  decode(frames) {
    for (const [frame, slot] of this.bitmaps) {
      if (frames.includes(frame)) continue;
      slot.images?.forEach((image) => image.close());
      this.bitmaps.delete(frame);
    }
    for (const frame of frames) {
      if (this.files.has(frame) && !this.bitmaps.has(frame)) this.decodeOne(frame);
    }
  }

  createBitmaps(frame) {
    return Promise.all(this.files.get(frame).map((file) => createImageBitmap(new Blob([file]))));
  }

  async decodeOne(frame) {
    const slot = {};
    this.bitmaps.set(frame, slot);
    const images = await this.createBitmaps(frame);
    if (this.bitmaps.get(frame) !== slot) return images.forEach((image) => image.close());
    slot.images = images;
    this.dispatchEvent(new CustomEvent("decoded", { detail: frame }));
  }

  /** [picture, heat map if there is one], or undefined while the frame is on its way. */
  images(frame) {
    return this.bitmaps.get(frame)?.images;
  }
}

export function paint(canvas, image) {
  if (canvas.width !== image.width || canvas.height !== image.height) {
    Object.assign(canvas, { width: image.width, height: image.height });
  }
  const context = canvas.getContext("2d");
  context.globalCompositeOperation = "copy";
  context.drawImage(image, 0, 0);
}
