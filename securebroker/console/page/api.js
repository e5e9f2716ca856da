// Calls to the console's process.

const GONE = "The console has stopped. Run “securebroker console” again, and open the address that it prints.";
const STALE =
  "This page's token is missing or out of date. Open the whole address that “securebroker console” printed.";
const BUSY_SHARE = 0.2; // a poll that is slow to answer is repeated less often

export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  /** The page's banner reports these. */
  get isOutage() {
    return [0, 401, 503].includes(this.status);
  }
}

export async function call(name, args = {}) {
  const headers = { Authorization: `Bearer ${localStorage.token}`, "Content-Type": "application/json" };
  let response, text;
  try {
    response = await fetch(`api/${name}`, { method: "POST", headers, body: JSON.stringify(args) });
    text = await response.text();
  } catch {
    throw new Failure(GONE, 0);
  }
  if (!response.ok) throw new Failure(response.status === 401 ? STALE : text, response.status);
  return JSON.parse(text);
}

/**
 * Calls `name` with `args()` over and over while the page is visible, until `signal` aborts.
 * Returns a function that calls it at once, and discards any answer that is under way.
 */
export function poll(signal, { name, args = () => ({}), everyMs = 1000, waits = false, onAnswer, onRefusal }) {
  let timer;
  let round = 0;
  async function ask() {
    clearTimeout(timer);
    const [mine, began, given] = [++round, performance.now(), args()];
    if (signal.aborted || document.hidden) return;
    const outcome = given && (await call(name, given).catch((failure) => failure));
    if (mine !== round || signal.aborted) return;
    const pause = waits ? everyMs : Math.max(everyMs, Math.min(10000, (performance.now() - began) / BUSY_SHARE));
    timer = setTimeout(ask, outcome instanceof Failure ? Math.max(everyMs, 1000) : pause);
    if (!(outcome instanceof Failure)) outcome && onAnswer(outcome);
    else onRefusal?.(outcome);
  }
  document.addEventListener("visibilitychange", ask, { signal });
  queueMicrotask(ask);
  return ask;
}
