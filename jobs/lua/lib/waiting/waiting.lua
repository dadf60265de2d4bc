-- Where a waiting job is: in its lane, delayed, or set aside for a reason of its own (a lock, an
-- unknown handler, a worker that cannot run it), so that the rest of its lane can go on; or
-- deferred, until other jobs have ended.
-- include store/absence
-- include jobs/records/journal
-- include jobs/relatives/chores
-- include jobs/waiting/deadlines
-- include jobs/waiting/following
-- include jobs/waiting/lanes
-- include jobs/waiting/rejudge

local waiting = {}
do
  -- The rest of a long line stays in it, until a claim or the sweep comes to it.
  local MOST_RECONSIDERED = 8

  local last_seq
  at_start(function() last_seq = nil end)

  function waiting.latest_seq() return last_seq or tonumber(call("GET", KEY.SEQ)) or 0 end

  -- A place in line: the time in microseconds, made unique, and no less than `least`.
  function waiting.next_seq(least)
    last_seq = math.max(least or 0, now_us, waiting.latest_seq() + 1)
    at_end.seq = function() call("SET", KEY.SEQ, digits(last_seq)) end
    return last_seq
  end

  -- Outside a lane a job is stored with its lane's name, so that the counts stay right even if
  -- its record is lost.
  local function entry_of(job) return job.id .. " " .. job.lane.name end

  local function reassign(job, changes)
    local provider, handler = job.lane.provider, job.lt_handler
    record.reassign(job, changes)
    if job.lane.provider == provider and job.lt_handler == handler then return end
    journal.set_aside(job)
    -- Provider batches may take here what they did not take there.
    record.set(job, { lt_unbatched = false, lt_misses = false })
  end

  -- Makes a job wait. `keep_place` is for one that was put back, or is "moved"; `due_ms` delays it.
  function waiting.enter(job, fields, keep_place, due_ms)
    if job.lt_pool then pools.note_progress(job, fields) end
    local changes = job.lt_handler and following.changes(job)
    if changes then
      reassign(job, changes)
      fields.origin = nil
      -- It need not step aside for the outage of a member that it has left.
      if changes.lt_handler and job.lt_doubted and keep_place then due_ms = nil end
    end
    local lane = job.lane
    job.has_left = nil
    due_ms = due_ms and due_ms > now_ms and due_ms
    if job.state ~= "waiting" and (job.lt_traceparent or fields.lt_traceparent) then
      fields.lt_entered = now_ms -- where the span of this wait begins
    end
    if fields.lt_deferred then return waiting.defer(job, fields, keep_place, due_ms) end
    if job.lt_left_calls then due_ms = waiting.await_left_calls(job, fields, due_ms) end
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
    backlog.count_for_tenant(lane, 1)
    if job.lt_pool then following.list(job) end
    if job.lt_deadline then deadlines.watch(job) end
    if job.lt_peak_from then
      absent[KEY.PEAK_FROM] = nil
      call("ZADD", KEY.PEAK_FROM, job.lt_peak_from, job.id)
    end
    if not due_ms then return lanes.add(job) end

    absent[KEY.DELAYED] = nil
    call("ZADD", KEY.DELAYED, due_ms, entry_of(job))
    backlog.count(lane, "delayed", 1)
    if call("ZRANK", KEY.DELAYED, entry_of(job)) == 0 then wake_workers() end
  end

  -- Takes a job out of the line that it was set aside in, if any. `how` is as lines.put takes it.
  local function leave_line(job, how)
    local place = places.of(entry_of(job))
    if place == lines.READY then return end
    backlog.count(job.lane, place.code, -1)
    lines.put(entry_of(job), how or lines.READY)
  end

  function waiting.leave(job, is_moving)
    job.has_left = true
    if job.lt_deferred then return waiting.leave_deferred(job, is_moving) end
    local lane = job.lane
    if job.lt_due or lane.is_stock then rq.unschedule(lane.name, job.id) end
    if not job.lt_due or lane.is_stock then rq.unlist(lane.name, job.id) end
    if lane.is_stock then return end

    backlog.count_for_tenant(lane, -1)
    if job.lt_pool then following.unlist(job) end
    if job.lt_deadline then deadlines.forget(job.id) end
    if job.lt_peak_from then call("ZREM", KEY.PEAK_FROM, job.id) end
    if job.lt_due then
      backlog.count(lane, "delayed", -call("ZREM", KEY.DELAYED, entry_of(job)))
    elseif not lanes.remove(job) then
      leave_line(job)
    end
  end

  -- Returns whether the policy wanted the job elsewhere.
  function waiting.follow(job)
    local changes = job.lt_handler and following.changes(job)
    if changes then waiting.move(job, changes) end
    return changes ~= nil
  end

  function waiting.has_timed()
    if absent[KEY.DELAYED] and absent[KEY.PEAK_FROM] then return false end
    return look_for(KEY.DELAYED, KEY.PEAK_FROM)
  end

  function waiting.job_of(entry)
    local id, lane_name = entry:match("(%S+) (%S+)")
    return record.load_or_replace(id, lane_name, "waiting")
  end

  local LOOK_AGAIN_MS, STILL_OUT = 60000, "a call of its last run is still in a provider batch"

  -- A job that is retried while such a call is out would pay for it again, so it is delayed until
  -- the answer is in its journal. Returns when it is due.
  function waiting.await_left_calls(job, fields, due_ms)
    for id in job.lt_left_calls:gmatch("%S+") do
      if call("HEXISTS", KEY.CALLS, id) == 1 then
        fields.lt_error = STILL_OUT
        return math.max(due_ms or 0, now_ms + LOOK_AGAIN_MS)
      end
    end
    fields.lt_left_calls = false
    if job.lt_error == STILL_OUT then fields.lt_error = false end
    return due_ms
  end

  -- A job that waits for others has its place in line already, and takes it when they have ended.
  function waiting.defer(job, fields, keep_place, due_ms)
    local lane = job.lane
    fields.lt_seq = keep_place and job.lt_seq or waiting.next_seq()
    fields.status, fields.lt_not_before = "deferred", due_ms or false
    record.move(job, "waiting", fields)
    rq.defer(lane.name, job.id)
    call("HSET", KEY.DEFERRED, job.id, lane.name)
    lanes.register(lane.name)
    backlog.count_for_tenant(lane, 1)
    backlog.count(lane, "dependency", 1)
    if job.lt_deadline then deadlines.watch(job) end
    chores.add("link", job.id)
  end

  function waiting.leave_deferred(job, is_moving)
    rq.unschedule(job.lane.name, job.id)
    backlog.count_for_tenant(job.lane, -1)
    backlog.count(job.lane, "dependency", -1)
    if job.lt_deadline then deadlines.forget(job.id) end
    call("HDEL", KEY.DEFERRED, job.id)
    if not is_moving then call("UNLINK", KEY.AWAITED .. job.id) end
    record.set(job, { lt_deferred = false })
  end

  function waiting.set_aside(job, blocker)
    lanes.remove(job)
    leave_line(job)
    lines.put(entry_of(job), blocker, job.lt_seq)
    backlog.count(job.lane, blocker.code, 1)
  end

  -- The scope for which a job is set aside; nil if it is not.
  function waiting.aside_for(job)
    local place = places.of(entry_of(job))
    return place ~= lines.READY and place.scope or nil
  end

  -- Returns a job that was set aside to its place in its lane. The claim judges it again.
  function waiting.recall(job, how)
    leave_line(job, how)
    job.lt_seq = job.lt_seq or waiting.next_seq()
    lanes.add(job)
  end

  -- For whoever lifts a pause, raises a cap or gives money back. Claims take what waits for the
  -- scope from its lines by turn. The first few are judged at once, so that `status` shows the
  -- change.
  function waiting.reconsider(scope)
    lines.open(scope)
    for _, member in ipairs(lines.some(scope, MOST_RECONSIDERED)) do
      local lane, id = lines.parse(member)
      if id then
        waiting.recall(waiting.job_of(member))
      else
        lanes.review(lane)
      end
    end
    local spent = lines.some(lanes.spent_scope(scope), MOST_RECONSIDERED)
    for _, name in ipairs(spent) do
      lanes.review(record.lane(name))
    end
    if #spent == MOST_RECONSIDERED then rejudge.again() end
  end

  -- Moves a job to another lane or handler, where it waits with the place in line that it had.
  -- `changes` are as following.to_handler gives them. The job may be one that waits, or one whose
  -- execution is being settled; then `fields` are what waiting.enter takes.
  function waiting.move(job, changes, fields)
    local due_ms
    fields = fields or {}
    if job.state == "waiting" and not job.has_left then
      fields.lt_deferred, due_ms =
        job.lt_deferred, job.lt_due or job.lt_deferred and job.lt_not_before
      waiting.leave(job, true)
    end
    reassign(job, changes)
    waiting.enter(job, fields, "moved", due_ms)
  end

  -- Moves delayed jobs that are due into their lanes, and those that can wait for the end of a
  -- peak no longer into lanes that ignore it. Returns how many.
  function waiting.promote(most)
    local entries = due(KEY.DELAYED, most)
    for _, entry in ipairs(entries) do
      local job = waiting.job_of(entry)
      job.lt_due = job.lt_due or now_ms
      waiting.leave(job)
      -- One that only stepped aside, as running/streaks.lua has it do, has kept its place.
      waiting.enter(job, {}, job.lt_doubted and true)
    end
    local ids = due(KEY.PEAK_FROM, most)
    for _, id in ipairs(ids) do
      call("ZREM", KEY.PEAK_FROM, id)
      local job = record.load(id)
      if job and job.state == "waiting" and not job.lane.allow_peak then
        waiting.move(job, { origin = job.origin .. ".peak", lt_peak_from = false })
      end
    end
    return math.max(#entries, #ids)
  end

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
end
