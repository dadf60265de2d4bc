#!lua flags=allow-oom
-- What a person, or the dispatcher, does to one job.
-- Request  id, action, token (the same if it is sent twice), by, and what the action takes;
--          if_state and if_version, as the caller saw the job when it decided; is_one_of_many,
--          and for the first of those `summary`, which is audited in the place of them all
-- Reply    the job (unless it is one of many), is_done and is_stale; false if there is no such job
-- replica awaited
-- include jobs/relatives/dependencies
-- include jobs/money/corrections
-- include jobs/records/dropping
-- include jobs/waiting/editing
-- include jobs/relatives/family

local actions = {}

local function decision(fields)
  fields.event, fields.by, fields.token = request.action, request.by, request.token
  return fields
end

local function record_decision(job, fields)
  history.add_decision(job, decision(fields))
  if request.is_one_of_many then return end
  audit(request.action, "job:" .. job.id, request.by, fields.note)
end

-- What the job said of itself stays. The decision only fills what it left blank.
local function end_anew(job, state)
  local outcome = {
    corrects = job.state,
    details = job.lt_details,
    summary = job.lt_summary or request.reason,
    error = job.lt_error,
    return_value = rq.last_returned(job.id),
    ended_ms = job.lt_ended,
    ended_at = job.ended_at,
    resolved_by = request.by,
  }
  -- The error of an unknown job only states the doubt, which is over. Its history keeps that.
  if job.state == "unknown" and state == "succeeded" then outcome.error = nil end
  record_decision(job, { state = state, note = job.state .. " -> " .. state })
  ending.reopen(job)
  ending.finish(job, state, outcome)
  return true
end

-- A job that waits in the middle of its work has started.
local function is_unstarted(job)
  return job.state == "waiting"
    and not (job.lt_resumes and job.lt_parks or job.lt_parked or job.lt_then)
end

function actions.withdraw(job)
  if not is_unstarted(job) then return false end
  ending.finish_waiting(job, "canceled", request.reason)
  return true
end

function actions.cancel(job)
  local has_failed = job.state == "failed" or job.state == "expired"
  if has_failed and call("EXISTS", KEY.WAITERS .. job.id) == 1 then
    return end_anew(job, "canceled")
  end
  -- Children may outlive a parent that has failed, or that did not wait for them.
  if job.lt_children then
    chores.add("cancel", job.id)
    if job.lt_ended then return true end
  end
  local is_under_way = reservations.find(job.id)
  if not is_under_way and job.state ~= "waiting" then return job.state == "canceled" end
  if not job.lt_stop then record_decision(job, { note = "it was " .. job.state }) end
  if is_under_way then
    executions.request_stop(job, "canceled", request.reason)
  else
    ending.finish_waiting(job, "canceled", request.reason)
  end
  return true
end

function actions.reword(job)
  if not is_unstarted(job) or not job.lt_handler then return false end
  record.set(job, { data = ARGV[4], description = request.title })
  journal.set_aside(job)
  return true
end

function actions.edit(job)
  if not editing.allows(job, request) then return false end
  record_decision(job, { note = request.note })
  editing.apply(job, request)
  return true
end

local MAY_RETRY = { failed = true, canceled = true, expired = true, unknown = true }

function actions.retry(job)
  if not MAY_RETRY[job.state] or job.lt_damaged or job.lt_reply then return false end
  if request.is_fresh then
    journal.begin_anew(job)
    record.set(job, { lt_left_calls = false })
  end
  if request.title then
    -- A title that was made from the old text follows the new one. One that was given stays.
    local title = job.description == request.old_title and request.title or nil
    record.set(job, { data = ARGV[4], description = title })
    journal.set_aside(job)
  end
  ending.run_again(job, decision({ note = family.grant_afresh(job) }), request.is_one_of_many)
  return true
end

function actions.resolve(job)
  if job.state ~= "unknown" and not job.lt_needs_person then return false end
  return end_anew(job, request.state)
end

function actions.attach(job)
  if job.state ~= "unknown" or not record.handler(job).is_remote then return false end
  record_decision(job, { state = "tracking", note = "polled again under a remote id" })
  ending.reopen(job)
  record.set(job, { lt_remote = request.remote })
  executions.attach(job, 0)
  return true
end

local function in_units(micros)
  return (string.format("%.6f", micros / 1e6):gsub("(%.%d%d%d-)0*$", "%1"))
end

function actions.correct(job)
  if reservations.find(job.id) or not (job.lt_execution or job.lt_spent) then return false end
  local before, changes = job.lt_spent or 0, {}
  if request.cost then
    changes[1] = "cost " .. in_units(before) .. " -> " .. in_units(request.cost)
  end
  if request.tokens then
    table.insert(
      changes,
      "tokens " .. digits(job.lt_used_tokens or 0) .. " -> " .. digits(request.tokens)
    )
  end
  local note = table.concat(changes, ", ") .. (request.reason and ": " .. request.reason or "")
  record_decision(job, { note = note, cost = request.cost and request.cost - before })
  corrections.apply(job, request, request.day)
  for _, scope in ipairs(record.demand(job).shares or {}) do
    waiting.reconsider(scope)
  end
  return true
end

local function export(job) return not request.is_one_of_many and history.export(job) or nil end

local function audit_summary()
  if call("SET", KEY.AUDITED .. request.token, 1, "NX", "EX", 3600) then
    audit(request.action, "jobs", request.by, request.summary)
  end
end

return reply(function()
  if request.summary then audit_summary() end
  local job = record.load(request.id)
  if not job or dropping.is_left_over(job) then return false end
  if job.lt_token == request.token or history.has_decision(job, request.token) then
    return { job = export(job), is_done = true }
  end
  local version = history.version(job)
  if (request.if_state or job.state) ~= job.state or (request.if_version or version) ~= version then
    return { job = export(job), is_done = false, is_stale = true }
  end
  local is_done = actions[request.action](job)
  if is_done then record.set(job, { lt_token = request.token }) end
  local has_chores = dependencies.work()
  -- A retry that came to nothing, since the job waits for a canceled one, is not counted.
  if request.is_one_of_many and request.action == "retry" and job.lt_ended then is_done = false end
  return { job = export(job), is_done = is_done, has_chores = has_chores }
end)
