-- A job's executions and people's decisions about it, oldest first. Their costs add up to the job's.
--
-- Most jobs run once, and their record says all of that. So an execution gets an entry only when
-- something is about to write over it, and readers are told of the latest one from the record.
-- include jobs/records/record

local history = {}
do
  local MOST_ENTRIES = 100

  local function stored(job)
    if not job.lt_history then return {} end
    local entries, _, found = {}, pcall(cjson.decode, job.lt_history)
    for _, entry in ipairs(type(found) == "table" and found or {}) do
      local is_sound = type(entry) == "table" and entry.event and type(entry.ended) == "number"
      entries[#entries + 1] = is_sound and entry or nil
    end
    return entries
  end

  local function save(job, entries)
    if #entries > MOST_ENTRIES then
      local first, second = table.remove(entries, 1), entries[1]
      entries[1] = {
        event = "left_out",
        started = first.started,
        ended = second.ended,
        cost = (first.cost or 0) + (second.cost or 0),
      }
    end
    record.set(job, { lt_history = cjson.encode(entries) })
  end

  local function find(entries, field, value)
    for _, entry in ipairs(entries) do
      if entry[field] == value then return entry end
    end
  end

  -- The latest execution has cost whatever no other entry accounts for.
  local function describe_latest(job, entries, outcome)
    local entry = find(entries, "execution", job.lt_execution)
    if not entry then
      entry = { event = "ran", execution = job.lt_execution }
      entries[#entries + 1] = entry
    end
    entry.started, entry.worker = job.lt_started, job.worker_name
    entry.state, entry.ended = outcome.state, outcome.ended or now_ms
    entry.summary, entry.error, entry.details = outcome.summary, outcome.error, outcome.details
    entry.cost = job.lt_spent
    for _, other in ipairs(job.lt_spent and entries or {}) do
      if other ~= entry then entry.cost = entry.cost - (other.cost or 0) end
    end
  end

  local function has_run(job) return job.lt_started and job.lt_execution end

  local function receipt_of(job)
    return {
      state = job.lt_state,
      ended = tonumber(job.lt_ended),
      summary = job.lt_summary,
      error = job.lt_error,
      details = job.lt_details,
    }
  end

  function history.read(job)
    local entries = stored(job)
    if has_run(job) and job.lt_ended and not find(entries, "execution", job.lt_execution) then
      describe_latest(job, entries, receipt_of(job))
    end
    return entries
  end

  -- Precedes any change to an ended job.
  function history.keep(job)
    local entries = history.read(job)
    if entries[1] then save(job, entries) end
  end

  -- The latest execution is over and charged. Without an `outcome`, the job has ended with it.
  function history.add_execution(job, outcome)
    if not has_run(job) or not (outcome or job.lt_history) then return end
    local entries = stored(job)
    describe_latest(job, entries, outcome or receipt_of(job))
    save(job, entries)
  end

  -- An execution that was given up for lost has reported after all. The job's cost has changed by
  -- `change`, and an `outcome` says how it ended.
  function history.amend(job, execution, change, outcome)
    local entries = stored(job)
    local entry = find(entries, "execution", execution)
    if not entry then return end
    if change ~= 0 then entry.cost = (entry.cost or 0) + change end
    if outcome then
      entry.state, entry.summary = outcome.state, outcome.summary
      entry.error, entry.details = outcome.error, outcome.details
    end
    save(job, entries)
  end

  -- `decision` has event, by and token; it may have state, note, and the change in cost.
  function history.add_decision(job, decision)
    local entries = history.read(job)
    decision.ended = now_ms
    entries[#entries + 1] = decision
    save(job, entries)
  end

  function history.has_decision(job, token) return find(stored(job), "token", token) ~= nil end

  -- Changes whenever the job is launched, ends or is acted on. It is worked out and not stored, so
  -- that it also follows what stock RQ does.
  function history.version(job)
    local parts = { job.state, job.lt_execution or "", job.lt_ended or "", job.lt_token or "" }
    return redis.sha1hex(table.concat(parts, " ")):sub(1, 10)
  end

  function history.export(job)
    local fields, entries = record.export(job), history.read(job)
    fields.version, fields.history = history.version(job), entries[1] and entries
    fields.lt_charges = job.lt_charges
    return fields
  end
end
