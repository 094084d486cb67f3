// The types of dom.js, for the modules that tsc checks.
export type Child = Node | string | number | false | null | undefined | Child[];
export type Attributes = Record<string, unknown>;
type Tag<S extends string> = S extends `${infer Name}.${string}` ? Name : S;
type ElementOf<S extends string> =
  Tag<S> extends keyof HTMLElementTagNameMap ? HTMLElementTagNameMap[Tag<S>] : HTMLElement;

export function fill<E extends Element>(element: E, ...children: Child[]): E;
export function html<S extends string>(
  selector: S,
  attributes?: Attributes,
  ...children: Child[]
): ElementOf<S>;
export function svg(tag: string, attributes?: Attributes, ...children: Child[]): SVGElement;
export function setText(element: Element, text: string | number): void;
export function tint(color: string): string;
export function clamp(value: number, low: number, high: number): number;
export function percent(fraction: number): string;
export function thousands(number: number): string;
export function onResize(element: Element, signal: AbortSignal, draw: () => void): void;
