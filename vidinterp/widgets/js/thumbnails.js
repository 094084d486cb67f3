// Small pictures for the filmstrip and the inspector, which share one line to Python.
import { html } from "./dom.js";
import { Pictures, paint } from "./pictures.js";

export class Thumbnails {
  groups = new Map();

  constructor(link, playhead) {
    this.playhead = playhead;
    this.pictures = new Pictures(link, "thumbnails", 400);
    this.pictures.addEventListener("arrived", () => this.refresh());
    this.pictures.addEventListener("decoded", () => this.refresh());
    playhead.addEventListener("move", () => this.request());
    playhead.addEventListener("readahead", () => this.request());
    playhead.pictures.addEventListener("arrived", () => this.request());
    link.watch("clip", (clip) => {
      if (clip.key === this.pictures.key) return;
      this.pictures.reset(clip);
      this.groups.clear();
    });
  }

  /** A canvas for each frame, painted when its picture comes. They replace the group's last ones. */
  canvases(group, frames) {
    const tiles = frames.map((frame) => ({ frame, canvas: html("canvas.vi-thumbnail") }));
    this.groups.set(group, tiles);
    this.refresh();
    return tiles.map((tile) => tile.canvas);
  }

  get tiles() {
    return [...this.groups.values()].flat();
  }

  get frames() {
    return [...new Set(this.tiles.map((tile) => tile.frame))].sort((a, b) => a - b);
  }

  /** Thumbnails give way while the viewer waits for the frame itself. */
  request() {
    const { pictures, frame, readAheadTimer } = this.playhead;
    if (pictures.files.has(frame) && !readAheadTimer) this.pictures.want(this.frames);
    else this.pictures.cancel();
  }

  refresh() {
    this.request();
    this.pictures.decode(this.frames);
    for (const { frame, canvas } of this.tiles) {
      const images = this.pictures.images(frame);
      if (!images || canvas.dataset.frame) continue;
      paint(canvas, images[0]);
      canvas.dataset.frame = frame;
    }
  }
}
