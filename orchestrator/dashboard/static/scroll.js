// Keeping the scroll position in the address. The browser's own restoring comes too early, while
// the page is still empty.

const SETTLE = 200; // milliseconds; browsers limit how often an address may be replaced

export class ScrollMemory {
  #route = null;
  #wanted = null; // a position that is yet to be restored
  #timer;

  constructor() {
    history.scrollRestoration = "manual";
    addEventListener("scroll", () => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.#save(), SETTLE);
    });
    addEventListener("click", () => this.#save(), { capture: true });
  }

  open(route) {
    this.#route = route;
    this.#wanted = Number(route.get("scroll")) || null;
  }

  /** Call this once the page has its content. */
  restore() {
    if (this.#wanted) scrollTo(0, this.#wanted);
    this.#wanted = null;
  }

  #save() {
    if (!this.#wanted) this.#route.replace({ scroll: Math.round(scrollY) || null });
  }
}
