// Asking the server.

/** No answer, with the reason in words for people. */
export class Refusal extends Error {}

/** Wait for a poll whose refusal its own feed reports. Any other error is a bug. */
export async function unlessRefused(poll) {
  try {
    await poll;
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
  }
}

export async function get(what, query, signal) {
  const given = Object.entries(query).filter(([, value]) => value);
  let response, text;
  try {
    response = await fetch(`api/${what}?${new URLSearchParams(given)}`, { signal });
    text = await response.text();
  } catch {
    throw new Refusal("orch dashboard doesn't answer. Trying again…");
  }
  if (!response.ok) throw new Refusal(text);
  return JSON.parse(text);
}
