-- A setback: Redis has gone back in time, or was emptied. The fleet is then paused, and the jobs
-- that may have run since are put in doubt, a few in each script.
--
-- A `mark` is how far a witness has seen Redis get: the latest event, audit entry, place in line and
-- setback. Heartbeats and sweeps leave no mark, so a failover that loses only those is no setback.
-- include jobs/running/executions
-- include jobs/waiting/waiting

local setback = {
  -- In the place of the id of an execution that Redis may have forgotten.
  ANY_EXECUTION = "forgotten",
}
do
  local MOST_REVIEWED = 50
  -- How long a dispatcher takes to add again what it had added before, and how long one is awaited.
  local CATCHING_UP_MS, DISPATCHER_AWAITED_MS = 30000, 86400000
  local BOOKING_MS = 86400000
  local AWAITED = "source " -- + its name: a field of KEY.DOUBTS
  local DOUBT = "Redis lost its latest data, so the job may or may not have run"

  local function latest(field) return tonumber(call("HGET", KEY.SETBACK, field)) or 0 end

  local function is_before(id, other)
    local ms, count = id:match("(%d+)-(%d+)")
    local other_ms, other_count = other:match("(%d+)-(%d+)")
    if ms ~= other_ms then return tonumber(ms) < tonumber(other_ms) end
    return tonumber(count) < tonumber(other_count)
  end

  -- Whether a stream lacks an entry that it had, other than by trimming or deleting it.
  local function has_lost(stream, id)
    if not id then return false end
    local nearest = redis.pcall("XREVRANGE", stream, id, "-", "COUNT", "1")[1]
    if nearest and nearest[1] == id then return false end
    local info = to_map(redis.pcall("XINFO", "STREAM", stream))
    if not info.length or is_before(info["last-generated-id"], id) then return true end
    local is_trimmed = not nearest and info["entries-added"] > info.length
    return not is_trimmed and is_before(info["max-deleted-entry-id"], id)
  end

  local function last_id(stream)
    local entry = redis.pcall("XREVRANGE", stream, "+", "-", "COUNT", "1")[1]
    return entry and entry[1]
  end

  function setback.mark()
    return {
      event = last_id(KEY.EVENTS),
      audit = last_id(KEY.AUDIT),
      seq = digits(waiting.latest_seq()),
      setback = call("HGET", KEY.SETBACK, "at_us") or nil,
    }
  end

  -- A job that someone's list or schedule made is never run again unasked, since its task may be
  -- ticked by now.
  local function may_run_again(job)
    local is_idempotent = job.lt_idempotent == "1"
      or (not job.lt_idempotent and record.handler(job).idempotent)
    return is_idempotent and not job.lt_origin
  end

  function setback.declare(by, cause)
    -- Whatever gets a place in line from here on is then known to be later.
    local at_us = waiting.next_seq(latest("at_us") + 1)
    call("DEL", KEY.DOUBTS)
    call("HSET", KEY.SETBACK, "at_us", digits(at_us))
    call("HSET", KEY.DOUBTS, "cursor", "0", "has_stock", "1")
    local advice = ", so jobs, pauses and spending may be missing. See the runbook's 'Lost data'."
    call("SET", KEY.PAUSE, cause .. advice)
    pause.remember(pause.read("global"), by)

    for _, id in ipairs(call("ZRANGE", KEY.LEASES, 0, -1)) do
      local reservation, job = reservations.find(id), record.load(id)
      if reservation and job and not may_run_again(job) then
        reservation.idempotent = nil
        reservations.save(id, reservation)
      end
    end
  end

  -- Returns whether this mark shows a setback that nobody has declared yet.
  function setback.notice(mark, by)
    if latest("at_us") > (tonumber(mark.setback) or 0) then return false end
    local is_behind = has_lost(KEY.EVENTS, mark.event)
      or has_lost(KEY.AUDIT, mark.audit)
      or waiting.latest_seq() < (tonumber(mark.seq) or 0)
    if is_behind then setback.declare(by, "Redis went back in time or was emptied") end
    return is_behind
  end

  function setback.note_dispatcher()
    if call("EXISTS", KEY.DOUBTS) == 1 then call("HSETNX", KEY.DOUBTS, "dispatcher_ms", now_ms) end
  end

  local function has_polled_since(health_key)
    return (tonumber(call("HGET", health_key, "success_ms")) or 0) * 1000 > latest("at_us")
  end

  -- A source may be read long after the rest was reviewed. The review then goes on, or begins again,
  -- for that source alone, until a poll of it has succeeded.
  function setback.await_poll(source, health_key)
    local is_long_ago = now_ms > latest("at_us") / 1000 + DISPATCHER_AWAITED_MS
    if is_long_ago or has_polled_since(health_key) then return end
    if call("HSETNX", KEY.DOUBTS, "cursor", digits(waiting.latest_seq())) == 1 then
      call("HSET", KEY.DOUBTS, "is_narrowed", "1")
    end
    call("HSET", KEY.DOUBTS, AWAITED .. source, health_key)
  end

  -- Lets go of the sources that have been read. Returns whether any is left.
  local function awaits_a_poll(review)
    local is_left = false
    for field, health_key in pairs(review) do
      if field:sub(1, #AWAITED) == AWAITED then
        if has_polled_since(health_key) then
          call("HDEL", KEY.DOUBTS, field)
        else
          is_left = true
        end
      end
    end
    return is_left
  end

  -- A dispatcher has lost its records too. So what it adds at first may be a task that ran, or
  -- still runs, or an occurrence that was due while Redis knew more.
  local function may_have_run(job)
    if job.state ~= "waiting" or may_run_again(job) then return false end
    if (job.lt_due or job.lt_not_before or 0) > now_ms then return false end
    if job.lane.is_stock then return call("HEXISTS", KEY.DOUBTS, "has_stock") == 1 end
    local is_new = job.lt_origin and not (job.lt_history or job.lt_execution)
    if call("HEXISTS", KEY.DOUBTS, "is_narrowed") == 1 then
      local source = is_new and cjson.decode(job.lt_origin).source
      return source and call("HEXISTS", KEY.DOUBTS, AWAITED .. source) == 1
    end
    return is_new or (job.lt_seq or 0) <= latest("at_us")
  end

  -- Ends a job as unknown, if it is one that the review under way would.
  function setback.doubt(job)
    if call("EXISTS", KEY.DOUBTS) == 0 or not may_have_run(job) then return end
    waiting.leave(job)
    record.set(job, { lt_lost = setback.ANY_EXECUTION })
    ending.finish(job, "unknown", { error = DOUBT })
  end

  -- Stock jobs wait in RQ's queues alone. Returns whether any is left.
  local function review_stock()
    local left = MOST_REVIEWED
    for _, provider in ipairs(call("SMEMBERS", KEY.PROVIDERS)) do
      local scheduled = rq.key("scheduled", provider)
      while record.has_stock(provider) do
        local id = rq.pop(provider)
          or call("ZRANGE", scheduled, 0, digits(now_ms / 1000), "BYSCORE", "LIMIT", 0, 1)[1]
        if not id then break end
        call("ZREM", scheduled, id)
        local job = record.load(id)
        if job then setback.doubt(job) end
        left = left - 1
        if left == 0 then return true end
      end
    end
    call("HDEL", KEY.DOUBTS, "has_stock")
  end

  -- Puts some more jobs in doubt. Returns whether others are left, so that none may start.
  function setback.review()
    local review = to_map(call("HGETALL", KEY.DOUBTS))
    if not review.cursor then return false end
    if review.has_stock and review_stock() then return true end
    local index, after = record.index("waiting"), "(" .. review.cursor
    local page =
      call("ZRANGE", index, after, "+inf", "BYSCORE", "LIMIT", 0, MOST_REVIEWED, "WITHSCORES")
    for i = 1, #page, 2 do
      local job = record.load(page[i])
      if job then setback.doubt(job) end
    end
    if page[1] then call("HSET", KEY.DOUBTS, "cursor", page[#page]) end
    if #page == 2 * MOST_REVIEWED then return true end

    local last_ms = latest("at_us") / 1000 + DISPATCHER_AWAITED_MS
    local ends_ms = review.dispatcher_ms and review.dispatcher_ms + CATCHING_UP_MS or last_ms
    if not review.is_narrowed and (now_ms <= ends_ms or pause.read("global")) then return false end
    if awaits_a_poll(review) and now_ms <= last_ms then
      call("HSETNX", KEY.DOUBTS, "is_narrowed", "1")
    else
      call("DEL", KEY.DOUBTS)
    end
    return false
  end

  local function payer_of(lane, handler) return charges.payer(lane, handler, budget.today()) end

  local function book_calls(payer, paid_at, job)
    for provider, paid in pairs(paid_at or {}) do
      local account = provider == payer.provider and payer.account or "default"
      local who = scopes_of(provider, account, payer.tenant)
      paid.basis = "metered"
      charges.put(charges.row(payer_of(who, payer.handler), paid), job)
    end
  end

  -- Books what a run has cost that Redis has forgotten, and that can settle no job. Its host keeps
  -- the outcome and delivers it again, also after a later setback, so the note of it stays.
  function setback.book(outcome)
    if not outcome.payer or now_ms - latest("at_us") / 1000 > BOOKING_MS then return end
    if call("HSETNX", KEY.SETBACK, "booked " .. outcome.execution, 1) == 0 then return end
    local payer = payer_of(scopes_of(unpack(outcome.payer)))
    local reported = { cost = outcome.cost, tokens = outcome.tokens, model = outcome.model }
    charges.put(charges.row(payer, reported))
    book_calls(payer, outcome.paid)
  end

  -- Lets the outcome of a run that Redis has forgotten settle its job, as that of a lost worker does.
  function setback.recall(job, outcome)
    setback.doubt(job)
    if job.lt_lost ~= setback.ANY_EXECUTION then
      return not job.lt_execution and not job.lt_attempts and setback.book(outcome)
    end
    if job.lt_execution == outcome.execution then return end
    local payer = payer_of(job.lane, job.lt_handler)
    record.set(job, { lt_lost = outcome.execution, lt_attempts = (job.lt_attempts or 0) + 1 })
    executions.leave_open(job, outcome.execution, { payer = payer, tokens = 0 })
    book_calls(payer, outcome.paid, job)
  end
end
