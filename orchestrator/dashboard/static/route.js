// All that a page shows is in its address, so any view can be reloaded or sent to someone.

export class Route {
  constructor(hash) {
    const [, page, query] = hash.match(/^#?\/?([^?]*)\??(.*)$/);
    this.page = page;
    this.query = new URLSearchParams(query);
    this.runs = this.query.getAll("run");
  }

  get(name) {
    return this.query.get(name);
  }

  /** The address of this page with other settings. One that is null is taken away. */
  with(changes) {
    const query = new URLSearchParams(this.query);
    for (const [name, value] of Object.entries(changes)) {
      if (value === null) query.delete(name);
      else query.set(name, value);
    }
    return `#/${this.page}?${query}`;
  }
}

export const toRun = (name) => `#/run?${new URLSearchParams({ run: name })}`;

export const toComparison = (names) =>
  `#/compare?${new URLSearchParams(names.map((name) => ["run", name]))}`;
