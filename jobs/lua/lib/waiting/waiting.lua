-- Where a waiting job is: in its lane, delayed, or set aside for a reason of its own (a lock, an
-- unknown handler, a worker that cannot run it), so that the rest of its lane can go on; or
-- deferred, until other jobs have ended.
-- include jobs/relatives/chores
-- include jobs/waiting/following
-- include jobs/waiting/lanes

local waiting = {}
on_first_use(waiting, function()
  local last_seq

  -- A place in line: the time in microseconds, made unique.
  function waiting.next_seq()
    last_seq = math.max(now_us, (last_seq or tonumber(call("GET", KEY.SEQ)) or 0) + 1)
    at_end.seq = function() call("SET", KEY.SEQ, digits(last_seq)) end
    return last_seq
  end

  local function aside_key(scope) return KEY.ASIDE .. scope end
  local function aside_code(scope)
    if scope:find("^family:") or scope:find("^batch:") then return "budget" end
    return concurrency.reviewed_handler(scope) and "review"
      or scope:find("^lock:") and "concurrency"
      or scope:find("^unable:") and "no_worker"
      or scope:find("^host:") and "host"
      or "no_policy"
  end

  -- Workers of the first format know nothing of this, but they recall jobs from any free lock.
  function waiting.unable_scope(lack)
    return (lines.ARE_PARTIAL and "lock:" or "") .. "unable:" .. lack
  end

  -- Outside a lane a job is stored with its lane's name, so that the counts stay right even if
  -- its record is lost.
  local function entry_of(job) return job.id .. " " .. job.lane.name end

  local function job_of(entry)
    local id, lane_name = entry:match("(%S+) (%S+)")
    return record.load_or_replace(id, lane_name, "waiting")
  end

  local function count_for_tenant(lane, change)
    counts.add(KEY.TENANT_BACKLOG .. lane.tenant, lane.provider, change)
  end

  -- A job that waits for others has its place in line already, and takes it when they have ended.
  local function defer(job, fields, keep_place, due_ms)
    local lane = job.lane
    fields.lt_seq = keep_place and job.lt_seq or waiting.next_seq()
    fields.status, fields.lt_not_before = "deferred", due_ms or false
    record.move(job, "waiting", fields)
    rq.defer(lane.name, job.id)
    call("HSET", KEY.DEFERRED, job.id, lane.name)
    lanes.register(lane.name)
    count_for_tenant(lane, 1)
    lanes.count(lane, "dependency", 1)
    if job.lt_deadline then call("ZADD", KEY.DEADLINES, job.lt_deadline, job.id) end
    chores.add("link", job.id)
  end

  local function leave_deferred(job, is_moving)
    rq.unschedule(job.lane.name, job.id)
    count_for_tenant(job.lane, -1)
    lanes.count(job.lane, "dependency", -1)
    if job.lt_deadline then call("ZREM", KEY.DEADLINES, job.id) end
    call("HDEL", KEY.DEFERRED, job.id)
    if not is_moving then call("UNLINK", KEY.AWAITED .. job.id) end
    record.set(job, { lt_deferred = false })
  end

  -- Makes a job wait. `keep_place` is for one that was put back, or is "moved"; `due_ms` delays it.
  function waiting.enter(job, fields, keep_place, due_ms)
    local changes = job.lt_handler and following.changes(job)
    if changes then
      following.change(job, changes)
      fields.origin = nil
    end
    local lane = job.lane
    due_ms = due_ms and due_ms > now_ms and due_ms
    if job.state ~= "waiting" and (job.lt_traceparent or fields.lt_traceparent) then
      fields.lt_entered = now_ms -- where the span of this wait begins
    end
    if fields.lt_deferred then return defer(job, fields, keep_place, due_ms) end
    fields.lt_seq = keep_place and job.lt_seq or waiting.next_seq()
    fields.lt_due = due_ms or false
    fields.status = due_ms and "scheduled" or nil
    if not keep_place and not due_ms then fields.enqueued_at = rq.now() end
    record.move(job, "waiting", fields)

    if due_ms then
      rq.schedule(lane.name, job.id, due_ms)
    else
      rq.push(lane.name, job.id, keep_place and keep_place ~= "moved")
    end
    if lane.is_stock then return wake_workers() end

    lanes.register(lane.name)
    count_for_tenant(lane, 1)
    if job.lt_pool then following.list(job) end
    if job.lt_deadline then call("ZADD", KEY.DEADLINES, job.lt_deadline, job.id) end
    if job.lt_peak_from then call("ZADD", KEY.PEAK_FROM, job.lt_peak_from, job.id) end
    if not due_ms then return lanes.add(job) end

    call("ZADD", KEY.DELAYED, due_ms, entry_of(job))
    lanes.count(lane, "delayed", 1)
    if call("ZRANK", KEY.DELAYED, entry_of(job)) == 0 then wake_workers() end
  end

  local function leave_aside(job, scope)
    lanes.count(job.lane, aside_code(scope), -call("ZREM", aside_key(scope), entry_of(job)))
    if call("EXISTS", aside_key(scope)) == 0 then call("SREM", KEY.ASIDES, scope) end
    lines.remove(scope, job.lane, entry_of(job))
    record.set(job, { lt_aside = false })
  end

  function waiting.leave(job, is_moving)
    if job.lt_deferred then return leave_deferred(job, is_moving) end
    local lane = job.lane
    if job.lt_due or lane.is_stock then rq.unschedule(lane.name, job.id) end
    if not job.lt_due or lane.is_stock then rq.unlist(lane.name, job.id) end
    if lane.is_stock then return end

    count_for_tenant(lane, -1)
    if job.lt_pool then following.unlist(job) end
    if job.lt_deadline then call("ZREM", KEY.DEADLINES, job.id) end
    if job.lt_peak_from then call("ZREM", KEY.PEAK_FROM, job.id) end
    if job.lt_due then
      lanes.count(lane, "delayed", -call("ZREM", KEY.DELAYED, entry_of(job)))
    elseif job.lt_aside then
      leave_aside(job, job.lt_aside)
    else
      lanes.remove(job)
    end
  end

  function waiting.set_aside(job, scope)
    lanes.remove(job)
    record.set(job, { lt_aside = scope })
    lanes.count(
      job.lane,
      aside_code(scope),
      call("ZADD", aside_key(scope), job.lt_seq, entry_of(job))
    )
    call("SADD", KEY.ASIDES, scope)
    lines.add(scope, job.lane, entry_of(job), job.lt_seq)
  end

  -- The job of an entry in a line; nil, and the entry dropped, if it is set aside no longer.
  function waiting.find_aside(scope, entry)
    if call("ZSCORE", aside_key(scope), entry) then return job_of(entry) end
    lines.remove(scope, record.lane(entry:match(" (%S+)")), entry)
  end

  -- The oldest job that is set aside under this scope.
  function waiting.first_aside(scope)
    local entry = call("ZRANGE", aside_key(scope), 0, 0)[1]
    return entry and record.load(entry:match("%S+"))
  end

  -- Returns a job to its place in its lane. The claim judges it again.
  function waiting.recall_job(job, scope)
    leave_aside(job, scope)
    job.lt_seq = job.lt_seq or waiting.next_seq()
    lanes.add(job)
  end

  -- Opens the scope's lines, from which claims recall jobs by turn. The oldest jobs are recalled
  -- at once, since workers of the first format neither fill those lines nor read them.
  function waiting.recall(scope, most)
    lines.open(scope)
    for _, entry in ipairs(call("ZRANGE", aside_key(scope), 0, most - 1)) do
      waiting.recall_job(job_of(entry), scope)
    end
  end

  -- Moves a waiting job to another lane or handler. It keeps its place in line.
  function waiting.move(job, changes)
    local fields = { lt_deferred = job.lt_deferred }
    waiting.leave(job, true)
    following.change(job, changes)
    waiting.enter(job, fields, "moved", job.lt_due or fields.lt_deferred and job.lt_not_before)
  end

  -- Returns whether the policy wanted the job elsewhere.
  function waiting.follow(job)
    local changes = job.lt_handler and following.changes(job)
    if changes then waiting.move(job, changes) end
    return changes ~= nil
  end

  -- Moves delayed jobs that are due into their lanes, and those that can wait for the end of a
  -- peak no longer into lanes that ignore it. Returns how many.
  function waiting.promote(most)
    local entries = due(KEY.DELAYED, most)
    for _, entry in ipairs(entries) do
      local job = job_of(entry)
      job.lt_due = job.lt_due or now_ms
      waiting.leave(job)
      waiting.enter(job, {})
    end
    local ids = due(KEY.PEAK_FROM, most)
    for _, id in ipairs(ids) do
      call("ZREM", KEY.PEAK_FROM, id)
      local job = record.load(id)
      if job and job.state == "waiting" and not job.lane.allow_peak then
        waiting.leave(job)
        job.lane = record.lane(job.origin .. ".peak")
        waiting.enter(job, { origin = job.lane.name, lt_peak_from = false }, true, job.lt_due)
      end
    end
    return math.max(#entries, #ids)
  end

  waiting.aside_code = aside_code
  function waiting.count_due()
    return call("ZCOUNT", KEY.DELAYED, "-inf", now_ms)
      + call("ZCOUNT", KEY.PEAK_FROM, "-inf", now_ms)
  end

  -- How long until `promote` has something to do; nil if nothing is ahead.
  function waiting.next_promotion_us()
    local soonest = math.huge
    for _, key in ipairs({ KEY.DELAYED, KEY.PEAK_FROM }) do
      soonest =
        math.min(soonest, tonumber(call("ZRANGE", key, "0", "0", "WITHSCORES")[2]) or math.huge)
    end
    return soonest < math.huge and math.max(0, soonest * 1000 - now_us) or nil
  end
end)
