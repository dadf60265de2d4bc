// Buttons and forms, which call the API.

const TOAST_MS = 8000;
const BUSY = "The action before this one is still under way.";
const NO_TEXT = "There is no text. Press again to add the job without one.";
const WAS_AWAY = "Redis was away for that action, and is back. Look whether it was done, or try again.";

let toastTimer;
let asked; // The action that the dialog is about, as it was when its button was pressed.
let isPosting = false;
let unsaved; // The question whose answer was refused, with what had been typed for it.
let outage; // What an action was told while Redis was away.
// If an answer is lost and the form is sent again, this key keeps it from adding a second job.
let key = newKey();

function newKey() {
  return `page-${crypto.getRandomValues(new BigUint64Array(2)).join("")}`;
}

function toast(text, { stays = false, tone = "" } = {}) {
  Object.assign(byId("toast"), { textContent: text, hidden: false, className: tone });
  clearTimeout(toastTimer);
  if (!stays) toastTimer = setTimeout(() => (byId("toast").hidden = true), TOAST_MS);
}

// That error is in the present tense, so it must not stay over figures that are live again.
function endOutage() {
  for (const place of document.querySelectorAll("#toast, [data-error]")) {
    if (place.textContent === outage) place.textContent = WAS_AWAY;
  }
  outage = undefined;
}

function valueOf({ type, inputMode, value, checked }) {
  if (type === "checkbox") return checked;
  if (type === "number") return Number(value);
  // In many countries a phone's keypad has a comma and no point. 1,000 could mean two things, so it stays.
  return inputMode === "decimal" ? value.replace(/^(0|\d+(?=,\d\d?$)),/, "$1.") : value;
}

function valuesOf(form) {
  const fields = [...form.querySelectorAll(":is(input, select, textarea):enabled")];
  const given = fields.filter((field) => (field.type === "checkbox" ? field.checked : field.value));
  return Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
}

async function post(path, body) {
  isPosting = true;
  try {
    // A keep may install a project and run its tests.
    const signal = AbortSignal.timeout(PATIENCE_MS * (path.endsWith("keep") ? 60 : body.where ? 10 : 1));
    const reply = await ask(`/api/v1/${path}`, { method: "POST", body: JSON.stringify(body), signal });
    const answer = await reply.json();
    if (reply.status === 503) outage = answer.error;
    return reply.ok ? { answer } : { error: answer.error };
  } catch {
    return { error: "lowtide did not answer, so this may or may not have been done." };
  } finally {
    isPosting = false;
  }
}

const countJobs = (count) => `${count.toLocaleString("en")} ${count === 1 ? "job" : "jobs"}`;

function tellChange({ done, counted }, { changed }) {
  const rest = counted > changed ? ` ${countJobs(counted - changed)} had moved on, and stayed so.` : "";
  if (changed) toast(done.replace("JOBS", countJobs(changed)) + rest);
  else toast(`Nothing was done.${rest}`, { stays: true, tone: "refused" });
}

function describeResume({ lifted, released, still_held, unlimited, still_paused }) {
  if (!lifted.length) return "There was nothing left to lift.";
  const jobs = Object.values(released).reduce((sum, count) => sum + count, 0);
  return [
    `Resumed, which releases ${jobs} waiting ${jobs === 1 ? "job" : "jobs"}.`,
    ...(still_held ? [`Something else still holds ${countJobs(still_held)}.`] : []),
    ...unlimited.map((name) => `Provider ${name} has no QPS limit, so its jobs may all start at once.`),
    ...still_paused.map((scope) => `Still paused: ${scope === "global" ? "everything" : scope.replace(":", " ")}.`),
  ].join(" ");
}

const describeDrop = ({ commit, carried_by }) => [
  `Dropped. For some days, “git branch NAME ${commit.slice(0, 12)}” brings it back.`,
  ...carried_by.map((id) => `Job ${id} rests on it, and still has that work.`),
].join(" ");

function tellKept({ reviewed, refused }) {
  const count = reviewed.reduce((sum, kept) => sum + 1 + kept.took_along.length, 0);
  const said = [`Kept ${countJobs(count)}.`, ...refused.map(({ error }) => error)].join(" ");
  toast(said, refused.length ? { stays: true, tone: "refused" } : {});
}

function offer(action) {
  const dialog = byId("question");
  asked = action;
  dialog.querySelector("form").reset();
  byId("question-title").textContent = action.question;
  byId("question-note").textContent = action.note;
  byId("yes").textContent = action.yes;
  for (const fields of dialog.querySelectorAll("fieldset")) fields.hidden = fields.disabled = fields.name !== action.fields;
  const typed = unsaved?.question === action.question ? unsaved.values : {};
  for (const [name, value] of Object.entries(typed)) dialog.querySelector("form").elements[name].value = value;
  dialog.showModal();
  // A key that is pressed twice must not answer the question too.
  (dialog.querySelector("input:enabled") ?? byId("never-mind")).focus();
}

async function countAndOffer(action) {
  toast("Counting…", { stays: true });
  const { answer, error } = await post(action.post, { ...JSON.parse(action.body), dry_run: true });
  if (error) return toast(error, { stays: true, tone: "refused" });
  if (!answer.matched) return toast("This applies to none of these jobs.");
  byId("toast").hidden = true;
  const states = Object.entries(answer.states).map(([state, count]) => `${count.toLocaleString("en")} ${state}`);
  const warning = answer.states.unknown && action.post === "jobs/retry" ? " An unknown job may have run already, so this may pay twice." : "";
  const question = action.question.replace("JOBS", countJobs(answer.matched));
  offer({ ...action, question, counted: answer.matched, note: `${states.join(", ")}. ${action.note}${warning}` });
}

// A plain link could not carry the token.
async function download({ download: path, name }) {
  toast("Collecting the results…", { stays: true });
  const reply = await ask(path, { signal: null }).catch(() => null);
  const file = reply?.ok && (await reply.blob().catch(() => null));
  if (!file) return toast("The results could not be fetched.", { stays: true, tone: "refused" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), PATIENCE_MS);
  toast(`Downloaded ${name}.`);
}

async function confirmAsked(form) {
  const [action, values] = [asked, valuesOf(form)];
  byId("question").close();
  toast("Working…", { stays: true });
  const { answer, error } = await post(action.post, { ...JSON.parse(action.body), ...values });
  unsaved = error && { question: action.question, values };
  if (error) toast(error, { stays: true, tone: "refused" });
  else if (action.post === "resume") toast(describeResume(answer));
  else if (action.post === "jobs/keep") tellKept(answer);
  else if ("matched" in answer) tellChange(action, answer);
  else if (answer.review === "dropped" && answer.commit) toast(describeDrop(answer), { stays: true });
  else toast(action.done);
  delete view.dataset.digest; // If a changed diff was the refusal, the toast has said so.
  refresh();
}

// A text that is being written outlives a visit to another view, for as long as the tab does.
const draftName = () => `draft ${location.pathname}`;

function restoreDraft() {
  const field = view.querySelector("textarea");
  if (!field || field.value || !sessionStorage[draftName()]) return;
  field.value = sessionStorage[draftName()];
  field.closest("details")?.setAttribute("open", "");
}

// The form was sent before with other words, and that was stored although its answer was lost.
function tellAdded(form, id) {
  const link = Object.assign(document.createElement("a"), { href: `/jobs/${encodeURIComponent(id)}`, textContent: `job ${id}` });
  form.querySelector("[data-error]").replaceChildren("Your earlier try did add ", link, ", as it was then. Press again to add this as a second job.");
  key = newKey();
}

// A renewal takes a form away when it no longer applies, but not what was typed in it.
function rescue(field, cause = "The job has moved on, so this can no longer be sent.") {
  if (!field?.value || field.isConnected || isPosting || isSignedOut()) return;
  byId("unsent-cause").textContent = cause;
  byId("unsent").querySelector("textarea").value = field.value;
  byId("unsent").showModal();
}

async function send(form) {
  const body = { ...JSON.parse(form.dataset.body ?? "{}"), ...valuesOf(form) };
  if (!body.text && form.querySelector("[data-error]").textContent !== NO_TEXT) return explain(form, NO_TEXT);
  const { answer, error } = await post(form.dataset.post, "keyed" in form.dataset ? { ...body, key } : body);
  explain(form, error ?? "");
  const earlier = error?.match(/key belongs to job (\S+),/);
  if (earlier) return tellAdded(form, earlier[1]);
  if (error) return rescue(form.elements.text, error);
  sessionStorage.removeItem(draftName());
  isPosting = true; // until the next page is there
  location.assign(`/jobs/${encodeURIComponent(answer.id)}`);
}

document.addEventListener("click", (event) => {
  // The second half of a double click lands on whatever has come under the pointer.
  if (event.detail > 1 && event.target.closest("button, a, #toast")) return event.preventDefault();
  if (event.target.id === "toast") event.target.hidden = true;
  const button = event.target.closest("button");
  if (!button) return;
  if (button.dataset.download) download(button.dataset);
  if (button.dataset.post && isPosting) toast(BUSY);
  else if (button.dataset.post) (JSON.parse(button.dataset.body).where ? countAndOffer : offer)({ ...button.dataset });
  if ("closes" in button.dataset) button.closest("dialog").close();
  if (button.id === "sign-out") {
    localStorage.removeItem(TOKEN);
    sessionStorage.clear();
    location.replace("/");
  }
});

document.addEventListener("input", ({ target }) => {
  if (target.nodeName === "TEXTAREA") sessionStorage[draftName()] = target.value;
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") byId("toast").hidden = true;
  if (event.repeat && event.key === "Enter" && event.target.nodeName !== "TEXTAREA") event.preventDefault();
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  event.preventDefault();
  if (form.id === "sign-in") {
    localStorage[TOKEN] = form.token.value.trim();
    refresh();
  } else if (form.role === "search") {
    location.search = new URLSearchParams(valuesOf(form));
  } else if (isPosting) {
    toast(BUSY);
  } else if (form.closest("dialog")) {
    confirmAsked(form);
  } else {
    send(form);
  }
});

addEventListener("pageshow", () => ([isPosting, key] = [false, newKey()]));
