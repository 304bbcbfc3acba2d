// What a run's processes printed, followed as it grows.

import { get } from "../api.js";
import { h } from "../dom.js";
import { asOnATerminal } from "../terminal.js";
import { choice, empty } from "./parts.js";

const MOST = 1_000_000; // characters
const TRACEBACKS = "failure.log";

export class Logs {
  #names = null;
  #log = {};

  async poll(feed, route, signal) {
    const run = feed.name;
    const { names } = await get("logs", { run }, signal);
    const name = chosenLog(names, feed, route);
    const old = name === this.#log.name ? this.#log : { name, text: "", offset: 0, isCut: false };
    const news = name && (await get("log", { run, log: name, offset: old.offset }, signal));
    this.#names = names;
    if (!news) return;
    const text = asOnATerminal((news.skipped ? "" : old.text) + news.text);
    const isCut = old.isCut || news.skipped || text.length > MOST;
    this.#log = { name, text: text.slice(-MOST), offset: news.offset, isCut };
  }

  view(feed, route) {
    if (!this.#names) return null;
    if (!this.#names.length) return empty("No logs yet");
    const chosen = chosenLog(this.#names, feed, route);
    const { text, isCut } = chosen === this.#log.name ? this.#log : {};
    return h(
      "div.logs",
      h(
        "nav",
        this.#names.map((log) => choice(route.with({ log }), log === chosen, log)),
      ),
      h(
        "div.listing",
        h(
          "pre",
          isCut && h("em", "Only the end is shown.\n"),
          text === "" ? h("em", "Nothing was printed.") : text,
        ),
      ),
    );
  }
}

function chosenLog(names, { run }, route) {
  const wanted = [route.get("log"), run.state === "failed" && TRACEBACKS];
  return (
    wanted.find((name) => names.includes(name)) ??
    names.find((name) => name.startsWith("worker")) ??
    names[0]
  );
}
