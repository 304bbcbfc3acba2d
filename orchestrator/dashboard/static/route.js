// All that a page shows is in its address, so any view can be reloaded or sent to someone.

/** The settings that limit the charts to a range, each in the units of one axis. */
export const ZOOMS = ["steps", "env_steps", "seconds"];
export const NO_ZOOM = Object.fromEntries(ZOOMS.map((name) => [name, null]));

export class Route {
  #hash;

  constructor(hash) {
    const [, page, query] = hash.match(/^#?\/?([^?]*)\??(.*)$/);
    this.#hash = hash;
    this.page = page;
    this.query = new URLSearchParams(query);
    this.runs = this.query.getAll("run");
  }

  get(name) {
    return this.query.get(name);
  }

  /** The two numbers of a setting like "10-20", or null. */
  range(name) {
    const ends = this.get(name)?.match(/^(\d+(?:\.\d+)?)-(\d+(?:\.\d+)?)$/);
    return ends ? [Number(ends[1]), Number(ends[2])] : null;
  }

  get isZoomed() {
    return ZOOMS.some((name) => this.range(name));
  }

  /** The address of this page with other settings. Each is a value, a list, or null for none. */
  with(changes) {
    return this.#address(this.#changed({ scroll: null, ...changes }));
  }

  /** Change the address in place, so that Back does not undo each key press. */
  replace(changes) {
    if (location.hash !== this.#hash) return; // the user has just followed a link
    const query = this.#changed(changes);
    if (`${query}` === `${this.query}`) return;
    this.query = query;
    history.replaceState(null, "", this.#address(query));
    this.#hash = location.hash;
  }

  #changed(changes) {
    const query = new URLSearchParams(this.query);
    for (const [name, values] of Object.entries(changes)) {
      query.delete(name);
      for (const value of [values ?? []].flat()) query.append(name, value);
    }
    query.sort();
    return query;
  }

  #address(query) {
    return `#/${this.page}?${query}`;
  }
}

export const toRun = (name) => `#/run?${new URLSearchParams({ run: name })}`;

export const toComparison = (names) =>
  `#/compare?${new URLSearchParams(names.map((name) => ["run", name]))}`;
