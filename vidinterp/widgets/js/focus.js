// Keyboard focus in panels that are rebuilt whenever Python sends a new state.

/**
 * Call `rebuild`, then focus the element that replaced the focused one, which has the same
 * `data-focus-key`. If there is none, the view gets the focus, so that its shortcuts still work.
 * @param {HTMLElement} container
 * @param {() => void} rebuild
 */
export function preserveFocus(container, rebuild) {
  const focused = container.querySelector(":focus");
  rebuild();
  if (!(focused instanceof HTMLElement)) return;
  const key = focused.dataset.focusKey;
  const candidates = [...container.querySelectorAll("[data-focus-key]")];
  const replacement = candidates.find((element) => element.getAttribute("data-focus-key") === key);
  const target = focused.isConnected ? focused : (replacement ?? container.closest(".vi-root"));
  if (target instanceof HTMLElement) target.focus({ preventScroll: true });
}

/**
 * Create a keydown listener that calls `handlers[event.key]`, and hides that key from the player.
 * @param {Record<string, () => unknown>} handlers
 * @returns {(event: KeyboardEvent) => void}
 */
export function createKeyListener(handlers) {
  return (event) => {
    const hasModifier = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
    if (hasModifier || !Object.hasOwn(handlers, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    handlers[event.key]();
  };
}
