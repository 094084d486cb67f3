// The types of playhead.js, for the modules that tsc checks.
export interface Clip {
  video: string;
  key: string;
  frames: number;
  playable: boolean;
  fps: number;
  size: [number, number];
}

export class Playhead extends EventTarget {
  frame: number;
  playing: boolean;
  pictures: { receive(message: object, buffers: DataView<ArrayBuffer>[]): void };
  get clip(): Clip;
  jump(frame: number): void;
  step(frames: number): void;
  pause(): void;
}
