-- Lanes, and the choice of the line that each stands in.
--
-- A lane's order is kept in a sorted set of ours, by arrival, and mirrored in its RQ queue. So a
-- job can return to its very place, and a stock worker that pops the queue takes nothing away.
-- A lane is judged by its head. One that a rule stops costs a claim nothing until its line opens.
-- include admission/rules
-- include jobs/waiting/backlog
-- include jobs/waiting/lines

local lanes = {}
do
  local keys = cached(function(lane) return KEY.LANE .. lane.name end)

  -- For any command but the gathered removal of a head.
  local function key_of(lane)
    gathered.flush_key(keys[lane])
    return keys[lane]
  end

  -- Lane -> ids and places in turn, from the index `at` on; it `is_whole` if the lane has no more.
  local fronts = per_run()

  -- The first job's id and its place in line. A claim that takes the head asks for the next, and
  -- one that takes two from a lane is likely to take more.
  function lanes.head(lane)
    local front = fronts[lane]
    if not front or not (front[front.at] or front.is_whole) then
      local count = front and 8 or 2
      front = call("ZRANGE", key_of(lane), "0", digits(count - 1), "WITHSCORES")
      fronts[lane], front.at, front.is_whole = front, 1, #front < 2 * count
    end
    local at = front.at
    -- Reading 16 digits is slow, and a claim asks several times.
    if front.read ~= at then
      front.read, front.seq = at, tonumber(front[at + 1])
    end
    return front[at], front.seq
  end

  function lanes.size(lane) return call("ZCARD", key_of(lane)) end
  function lanes.position(lane, id) return call("ZRANK", key_of(lane), id) end

  local savers = per_run(function(tenant) return call("HGET", KEY.SAVING, tenant) end)

  -- A job that waits only for money that its tenant has reserved keeps its turn. This gives its
  -- blocker, if it goes before `job`.
  function lanes.saver_ahead(job)
    local limits = policy.limits[job.lane.tenant_scope]
    local name = (limits.daily or limits.monthly) and savers[job.lane.tenant]
    local id = name and name ~= job.lane.name and lanes.head(record.lane(name))
    local saver = id and record.load(id)
    if not saver or not turns.goes_before(saver, job) then return nil end
    local lane, found = saver.lane, nil
    local blockers = rules.check_account(rules.check_provider({}, lane.provider), lane)
    for _, blocker in ipairs(rules.check_tenant(blockers, lane, record.demand(saver))) do
      if blocker.cause == "reserved" then
        found, blocker.ahead = blocker, id
      elseif not blocker.is_brief then
        return nil
      end
    end
    return found
  end

  local function note_saver(lane, before, blocker)
    local is_saving = blocker.cause == "reserved" and not blocker.ahead
    if is_saving then
      savers[lane.tenant] = lane.name
      call("HSET", KEY.SAVING, lane.tenant, lane.name)
    elseif before.code == "budget" and savers[lane.tenant] == lane.name then
      savers[lane.tenant] = false
      call("HDEL", KEY.SAVING, lane.tenant)
      lines.open(lane.tenant_scope)
    end
  end

  -- What its tenant's limits or a spent budget have against a lane with this head.
  function lanes.tenant_blocker(head, demand)
    return rules.check_tenant({}, head.lane, demand)[1] or lanes.saver_ahead(head)
  end

  -- The peak is left out, since the claim asks about it once for all of a provider's lanes.
  local function account_blocker(lane)
    local found = rules.check_account({}, lane)
    for i = 1, #found do
      if found[i].scope == lane.account_scope then return found[i] end
    end
  end

  -- A lane waits for what will last longest. Between two full caps it stays where it is.
  local function choose(lane, of_tenant, of_account)
    if not (of_tenant and of_account) then return of_tenant or of_account end
    if not (of_tenant.is_brief or of_tenant.cause == "reserved") then return of_tenant end
    local stays = of_tenant.is_brief and places.of(lane.name).scope == of_account.scope
    return (stays or not of_account.is_brief) and of_account or of_tenant
  end

  -- What a lane with this head must wait for.
  function lanes.blocker(head, demand)
    return choose(head.lane, lanes.tenant_blocker(head, demand), account_blocker(head.lane))
  end

  -- A spent budget has a line apart from its scope's. No job's end makes room in it, and a job that
  -- does not fit must not hide a cheaper one.
  function lanes.spent_scope(scope) return "spent:" .. scope end

  local function backlog_code(lane, place)
    return place.scope == lane.account_scope and "ready" or place.code
  end

  -- What the backlog counts the lane's jobs under.
  function lanes.code(lane) return backlog_code(lane, places.of(lane.name)) end

  -- Stands a lane in the line of a blocker, or of lines.READY or lines.AHEAD.
  function lanes.stand(lane, blocker)
    local before, _, seq = places.of(lane.name), lanes.head(lane)
    if blocker.code == "paused" then pause.notice(blocker.scope) end
    if blocker.code == "budget" and blocker.cause ~= "reserved" then
      blocker = { code = "budget", scope = lanes.spent_scope(blocker.scope) }
    end
    note_saver(lane, before, blocker)
    lines.put(lane.name, blocker, seq)

    local was, code = backlog_code(lane, before), backlog_code(lane, blocker)
    if was ~= code then
      local size = lanes.size(lane)
      backlog.count(lane, was, -size)
      backlog.count(lane, code, size)
    end
    if seq and code == "ready" then
      -- Time behind a pause or a budget is not time in which the job could have run.
      backlog.note_runnable(lane, (was == "ready" or was == "concurrency") and seq or now_us)
    elseif was == "ready" then
      backlog.note_not_runnable(lane)
    end
    if seq and blocker.code == "ready" and before ~= lines.READY then wake_workers() end
  end

  -- Stands a lane where its head belongs now. One that only its account stops is left ready, until
  -- a claim comes to it.
  function lanes.review(lane)
    local id = lanes.head(lane)
    local head = id and record.load(id)
    if head then policy.fetch(lane, head.lt_handler) end
    local blocker = head and lanes.tenant_blocker(head, record.demand(head))
    if blocker or (id and places.of(lane.name).scope == lane.account_scope) then
      blocker = choose(lane, blocker, account_blocker(lane))
    end
    lanes.stand(lane, blocker or lines.READY)
  end

  lanes.register = once(function(name)
    if call("ZADD", KEY.LANES, "0", name) == 0 then return end
    rq.add_queue(name)
    providers.register(record.lane(name).provider)
  end)

  function lanes.add(job)
    local lane = job.lane
    backlog.count(lane, lanes.code(lane), call("ZADD", key_of(lane), digits(job.lt_seq), job.id))
    fronts[lane] = nil
    if lanes.position(lane, job.id) == 0 then
      lanes.review(lane)
      wake_workers()
    end
  end

  local function remove_head(lane, id)
    local place = places.of(lane.name)
    gathered.write("ZREM", keys[lane], id)
    backlog.count(lane, backlog_code(lane, place), -1)
    fronts[lane].at = fronts[lane].at + 2
    if place ~= lines.READY then return lanes.review(lane) end
    -- A ready lane is judged when its turn comes.
    local _, seq = lanes.head(lane)
    if not seq then return lanes.stand(lane, lines.READY) end
    lines.move_ready(lane, seq)
    backlog.note_runnable(lane, seq)
  end

  -- Returns whether the job was in its lane.
  function lanes.remove(job)
    local lane = job.lane
    if lanes.head(lane) == job.id then
      remove_head(lane, job.id)
      return true
    end
    if call("ZREM", key_of(lane), job.id) == 0 then return false end
    backlog.count(lane, lanes.code(lane), -1)
    fronts[lane] = nil
    return true
  end

  -- The names of the known lanes in a range, which is written as for ZRANGEBYLEX.
  function lanes.named(from, to, most)
    return call("ZRANGE", KEY.LANES, from, to, "BYLEX", "LIMIT", 0, most)
  end

  function lanes.forget(lane)
    call("ZREM", KEY.LANES, lane.name)
    if backlog.of_tenant(lane.tenant, lane.provider) == 0 then turns.forget(lane) end
    rq.remove_queue(lane.name)
  end
end
