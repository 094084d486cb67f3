// The types of link.js, for the modules that tsc checks. The caller names the type of a value
// that comes from Python.
export class Link extends EventTarget {
  viewer: string;
  signal: AbortSignal;
  get<T>(name: string): T;
  watch<T>(name: string, draw: (value: T) => void): void;
  onMessage<T>(type: string, handle: (message: T, buffers: DataView<ArrayBuffer>[]) => void): void;
  tell(action: string, args: object): void;
  ask(action: string, args?: object, key?: string | symbol): void;
  request<T>(action: string, args?: object): Promise<T>;
}
