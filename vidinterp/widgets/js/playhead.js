// Which frame is current, and playback. Stepping never waits for Python.
import { clamp } from "./dom.js";
import { Pictures } from "./pictures.js";

const AHEAD = 60;
const BEHIND = 20;
const URGENT = 30;
const FILES_KEPT = 600;
const REPORT_MS = 200;
const READ_AHEAD_DELAY_MS = 100;

const span = (from, to) => Array.from({ length: Math.max(0, to - from) }, (_, i) => from + i);

/** Emits "move" when the frame changes, and "mode" when playback or its settings do. */
export class Playhead extends EventTarget {
  frame = 0;
  direction = 1;
  playing = false;
  looping = false;
  speed = 1;

  constructor(link) {
    super();
    this.link = link;
    this.pictures = new Pictures(link, "frames", FILES_KEPT);
    this.pictures.addEventListener("arrived", () => this.decode());
    link.watch("cursor", ({ frame, viewer }) => {
      // The echo of this view's report matters only if another view's has moved it meanwhile.
      const isAhead = this.playing || this.report || link.waiting.has("moved");
      if (viewer === link.viewer && (isAhead || frame === this.frame)) return;
      this.pause();
      this.direction = 1;
      this.show(frame);
    });
    link.watch("clip", () => this.show(this.frame));
    this.requestFrames();
    link.signal.addEventListener("abort", () => this.pause());
  }

  get clip() {
    return this.link.get("clip");
  }

  show(frame) {
    if (this.clip.key !== this.pictures.key) {
      this.pictures.reset(this.clip);
      clearTimeout(this.readAheadTimer);
      this.readAheadTimer = setTimeout(() => {
        this.readAheadTimer = null;
        this.requestFrames();
        this.dispatchEvent(new Event("readahead"));
      }, READ_AHEAD_DELAY_MS);
    }
    this.frame = clamp(frame, 0, this.clip.frames - 1);
    queueMicrotask(() => this.requestFrames());
    this.decode();
    this.dispatchEvent(new Event("move"));
  }

  requestFrames() {
    if (this.readAheadTimer) this.pictures.want([this.frame]);
    else this.pictures.want(this.window(AHEAD, BEHIND), this.window(URGENT, 0));
  }

  /** The frames around this one, most urgent first: itself, those it is heading for, the rest. */
  window(ahead, behind) {
    const { frame, direction } = this;
    const after = span(
      frame + 1,
      Math.min(this.clip.frames, frame + 1 + (direction < 0 ? behind : ahead)),
    );
    // Video decodes forwards only, so the earlier frames are asked for in rising order too.
    const before = span(Math.max(0, frame - (direction < 0 ? ahead : behind)), frame);
    return direction < 0 ? [frame, ...before, ...after] : [frame, ...after, ...before];
  }

  decode() {
    this.pictures.decode(this.window(6, 2));
  }

  /** Move at the viewer's wish, and tell Python soon after. */
  seek(frame) {
    const step = frame - this.frame;
    this.direction = step < 0 && step >= -10 ? -1 : 1;
    this.show(frame);
    this.report ??= setTimeout(() => {
      this.report = null;
      this.link.ask(
        "moved",
        { frame: this.frame, serial: this.link.get("cursor").serial },
        "moved",
      );
    }, REPORT_MS);
  }

  jump(frame) {
    this.pause();
    this.seek(frame);
  }

  step(frames) {
    this.jump(this.frame + frames);
  }

  /** The nearest mark after (1) or before (-1) the playhead, if there is one. */
  mark(direction) {
    const marks = this.link.get("marks");
    const beyond = (mark) => direction * (mark.frame - this.frame) > 0;
    return direction > 0 ? marks.find(beyond) : marks.findLast(beyond);
  }

  jumpToMark(direction) {
    const mark = this.mark(direction);
    if (mark) this.jump(mark.frame);
  }

  set(settings) {
    Object.assign(this, settings);
    this.dispatchEvent(new Event("mode"));
  }

  pause() {
    cancelAnimationFrame(this.animation);
    if (this.playing) this.set({ playing: false });
  }

  toggle() {
    if (this.playing) return this.pause();
    if (this.frame === this.clip.frames - 1) this.seek(0);
    this.set({ playing: true });
    this.tick(performance.now(), 0);
  }

  /** `owed` is how many frames the clock is ahead. It stands still while the next is on its way. */
  tick(then, owed) {
    this.animation = requestAnimationFrame((now) => {
      const last = this.clip.frames - 1;
      owed += (clamp(now - then, 0, 100) / 1000) * this.clip.fps * this.speed;
      if (owed >= 1) {
        if (this.frame === last && !this.looping) return this.pause();
        const next = this.frame === last ? 0 : Math.min(last, this.frame + Math.floor(owed));
        const ready = !this.clip.playable || next === 0 || this.pictures.files.has(next);
        if (ready) this.seek(next);
        owed = ready ? owed % 1 : 1;
      }
      this.tick(now, owed);
    });
  }
}
