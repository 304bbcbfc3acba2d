// One run, one sweep or one script.

import { h } from "../dom.js";
import { Feed } from "../feed.js";
import { JobFile } from "../jobfile.js";
import { toRun } from "../route.js";
import { actors } from "../views/actors.js";
import { checkpoints } from "../views/checkpoints.js";
import { curves } from "../views/curves.js";
import { events } from "../views/events.js";
import { Fits } from "../views/fits.js";
import { fleet } from "../views/fleet.js";
import { job } from "../views/job.js";
import { Logs } from "../views/logs.js";
import { choice, empty } from "../views/parts.js";
import { standing } from "../views/standing.js";
import { trials } from "../views/trials.js";

export class RunPage {
  #feed;
  #job;
  #logs = new Logs();
  #fits = new Fits();

  constructor(route) {
    const [name = ""] = route.runs;
    const [run, trial] = name.split("/");
    this.#feed = new Feed(name);
    this.#job = new JobFile(this.#feed);
    this.crumbs = [{ text: run, href: toRun(run) }];
    if (trial) this.crumbs.push({ text: `trial ${trial}`, href: toRun(name) });
  }

  get isLive() {
    return this.#feed.isLive;
  }

  async poll(route, signal) {
    const feed = this.#feed;
    const tab = route.get("tab") ?? "overview";
    await feed.poll(route, signal);
    if (tab === "logs") await this.#logs.poll(feed, route, signal);
    if (tab === "job") await this.#job.poll(signal);
    if (tab === "overview" && feed.run.fits) await this.#fits.poll(feed.run, route, signal);
  }

  view(route) {
    const feed = this.#feed;
    if (!feed.run) return feed.problem ? empty(feed.problem) : h("p.loading", "Reading the run…");
    const trainsItself = !feed.run.sweep && !feed.run.fits;
    const tabs = [
      { name: "overview", view: () => this.#overview(route) },
      trainsItself && { name: "checkpoints", view: () => checkpoints(feed, route) },
      { name: "events", view: () => events(feed) },
      { name: "logs", view: () => this.#logs.view(feed, route) },
      { name: "job", view: () => this.#job.text !== null && job(this.#job.text) },
    ].filter(Boolean);
    const open = tabs.find(({ name }) => name === route.get("tab")) ?? tabs[0];
    return [
      h("div.stack", standing(feed)),
      h(
        "nav.tabs",
        tabs.map(({ name }) => choice(route.with({ tab: name }), name === open.name, name)),
      ),
      h("div.stack", open.view()),
    ];
  }

  #overview(route) {
    const feed = this.#feed;
    if (feed.run.sweep) return trials(feed, route);
    if (feed.run.fits) return this.#fits.view(feed.run, route);
    return feed.events.length > 0 && [actors(feed, route), curves(feed, route), fleet(feed)];
  }
}
