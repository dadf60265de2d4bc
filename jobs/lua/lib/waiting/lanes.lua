-- Lanes, and what keeps each of them waiting.
--
-- A lane's order is kept in a sorted set of ours, by arrival, and mirrored in its RQ queue. So a
-- job can return to its very place, and a stock worker that pops the queue takes nothing away.
-- A lane that holds jobs is either ready, in its gate's sorted set, or blocked under its blocker,
-- where it costs a claim nothing. Either way it stands in the line that says when its turn comes.
-- include admission/rules
-- include jobs/waiting/lines

local lanes = {}

-- It stands apart, since most settlements need nothing else of this library.
function lanes.may_wait_for(scope)
  return call("EXISTS", KEY.DESKS .. scope, KEY.BLOCKED .. ":" .. scope) > 0
end

on_first_use(lanes, function()
  -- The rest of a long list waits in its line, until a claim or the sweep comes to it.
  local MOST_UNBLOCKED = 8

  local function key_of(lane) return KEY.LANE .. lane.name end
  local function ready_key(gate) return KEY.READY .. gate end
  local function oldest_key(gate) return KEY.OLDEST .. gate end
  local function backlog_key(provider) return KEY.BACKLOG .. provider end
  local function lowest(key) return call("ZRANGE", key, "0", "0", "WITHSCORES") end

  -- Jobs are counted by gate and by what keeps them: "ready", or a reason code.
  function lanes.count(lane, code, change)
    counts.add(backlog_key(lane.provider), lane.gate .. " " .. code, change)
  end

  local read_backlog_field = once(function(field)
    local gate, provider, account, kind, code = field:match("^(([^.]+)%.([^.]+)%.(%a+)) (.+)$")
    local name = provider .. "." .. account .. ".default.0" .. (kind == "peak" and ".peak" or "")
    return { gate = gate, lane = record.lane(name), code = code }
  end)

  -- gate -> {lane = one that stands for the gate, jobs = {code -> count}}
  function lanes.gates(provider)
    local gates = {}
    for field, count in pairs(counts.all(backlog_key(provider))) do
      local read = read_backlog_field(field)
      gates[read.gate] = gates[read.gate] or { lane = read.lane, jobs = {} }
      gates[read.gate].jobs[read.code] = count
    end
    return gates
  end

  -- The same for a few gates, picked by chance, as the lanes that stand for them.
  function lanes.some_gates(provider, most)
    local gates = {}
    for _, field in ipairs(call("HRANDFIELD", backlog_key(provider), most)) do
      gates[read_backlog_field(field).gate] = read_backlog_field(field).lane
    end
    return gates
  end

  -- {code, scope} of the blocker that a lane is blocked under; false if it is not.
  local block_of, blocks = once(function(name)
    local code, scope = (call("HGET", KEY.BLOCKED, name) or ""):match("(%S+) (%S+)")
    return code and { code = code, scope = scope }
  end)

  local saver_of, savers = once(function(tenant) return call("HGET", KEY.SAVING, tenant) end)

  local heads = {}

  -- The first job's id and its place in line.
  function lanes.head(lane)
    local head = heads[lane.name]
    if not head then
      head = lowest(key_of(lane))
      heads[lane.name], head[2] = head, tonumber(head[2])
    end
    return head[1], head[2]
  end

  function lanes.size(lane) return call("ZCARD", key_of(lane)) end
  function lanes.position(lane, id) return call("ZRANK", key_of(lane), id) end

  local function set_block(lane, blocker)
    local before = block_of(lane.name)
    if before then call("SREM", KEY.BLOCKED .. ":" .. before.scope, lane.name) end
    if before and saver_of(lane.tenant) == lane.name then
      savers[lane.tenant] = false
      call("HDEL", KEY.SAVING, lane.tenant)
      lines.open(lane.tenant_scope)
    end
    if blocker then
      call("SADD", KEY.BLOCKED .. ":" .. blocker.scope, lane.name)
      call("HSET", KEY.BLOCKED, lane.name, blocker.code .. " " .. blocker.scope)
    else
      call("HDEL", KEY.BLOCKED, lane.name)
    end
    local size = lanes.size(lane)
    lanes.count(lane, before and before.code or "ready", -size)
    lanes.count(lane, blocker and blocker.code or "ready", size)
    blocks[lane.name] = blocker or false
  end

  local line_of, placings = once(
    function(name) return call("HGET", KEY.PLACED, name) or lines.READY end
  )
  function lanes.line(lane) return line_of(lane.name) end

  -- Stands a lane in a scope's line, or without a scope in none.
  local function place(lane, scope)
    local before = line_of(lane.name)
    if before ~= scope then
      lines.remove(before, lane, lane.name)
      if before == lines.READY then lines.open_behind(lane) end
      placings[lane.name] = scope or lines.READY
      if scope and scope ~= lines.READY then
        call("HSET", KEY.PLACED, lane.name, scope)
      elseif before ~= lines.READY then
        call("HDEL", KEY.PLACED, lane.name)
      end
    end
    if scope then lines.add(scope, lane, lane.name, select(2, lanes.head(lane))) end
  end

  -- Lanes that are yet to be written to their gates, and since when each is ready. A claim readies
  -- the same lane again with every job that it takes.
  local readied = {}

  local function write_readied()
    for lane, since_us in pairs(readied) do
      call("ZADD", ready_key(lane.gate), digits(turns.rank(lane)), lane.name)
      call("ZADD", oldest_key(lane.gate), "GT", digits(since_us), lane.name)
    end
    readied = {}
  end

  local function unready(lane)
    readied[lane] = nil
    call("ZREM", ready_key(lane.gate), lane.name)
    call("ZREM", oldest_key(lane.gate), lane.name)
  end

  local function make_ready(lane, since_us)
    turns.join(lane)
    readied[lane], at_end.readied = math.max(since_us, readied[lane] or 0), write_readied
  end

  -- The peak is left out, since it shuts a whole desk.
  function lanes.account_blocker(lane)
    for _, blocker in ipairs(rules.check_account({}, lane)) do
      if blocker.scope == lane.account_scope then return blocker end
    end
  end

  -- A job that waits only for money that its tenant has reserved keeps its turn. This gives its
  -- blocker, if it goes before `job`.
  function lanes.saver_ahead(job)
    local limits = policy.limits(job.lane.tenant_scope)
    local name = (limits.daily or limits.monthly) and saver_of(job.lane.tenant)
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

  -- What a lane with this head would be blocked under.
  function lanes.blocker(head, demand)
    return rules.check_tenant({}, head.lane, demand)[1] or lanes.saver_ahead(head)
  end

  -- Stands a lane in the line of its blocker's scope.
  function lanes.hold_back(lane, blocker)
    if blocker.code == "paused" then pause.notice(blocker.scope) end
    place(lane, blocker.scope)
    -- A budget that has no room for this job may have some for those before it.
    if blocker.code ~= "budget" then lines.close(lane, blocker.scope, blocker) end
  end

  function lanes.block(lane, blocker)
    local before = block_of(lane.name)
    if not (before and before.code == blocker.code and before.scope == blocker.scope) then
      unready(lane)
      set_block(lane, blocker)
    end
    if blocker.code == "budget" and blocker.cause ~= "reserved" then
      -- Only a new day or policy helps, and then every blocked lane is reviewed.
      turns.join(lane)
      return place(lane, nil)
    end
    if blocker.code == "budget" and not blocker.ahead then
      savers[lane.tenant] = lane.name
      call("HSET", KEY.SAVING, lane.tenant, lane.name)
    end
    lanes.hold_back(lane, blocker)
  end

  -- Blocks or readies a lane by what its head faces now.
  function lanes.review(lane)
    local id, seq = lanes.head(lane)
    local before, line = block_of(lane.name), line_of(lane.name)
    local head = id and record.load(id)
    local blocker = head and lanes.blocker(head, record.demand(head))
    local shut = id and line == lane.account_scope and lanes.account_blocker(lane)
    if blocker then
      lanes.block(lane, blocker)
    else
      if before then set_block(lane, nil) end
      if not id then
        unready(lane)
        return place(lane, nil)
      end
      -- Time behind a pause or a budget is not time in which the job could have run.
      make_ready(lane, before and before.code ~= "concurrency" and now_us or seq)
      if not shut then place(lane, lines.READY) end
      if not shut and (before or line ~= lines.READY) then wake_workers() end
    end
    if shut then lanes.hold_back(lane, shut) end
  end

  function lanes.unblock(scope)
    lines.open(scope)
    for _, name in ipairs(call("SRANDMEMBER", KEY.BLOCKED .. ":" .. scope, digits(MOST_UNBLOCKED))) do
      lanes.review(record.lane(name))
    end
  end

  local register = once(function(name)
    if call("ZADD", KEY.LANES, "0", name) == 0 then return end
    rq.add_queue(name)
    call("SADD", KEY.PROVIDERS, record.lane(name).provider)
  end)
  lanes.register = register

  local function code_of(lane)
    local block = block_of(lane.name)
    return block and block.code or "ready"
  end

  function lanes.add(job)
    local lane = job.lane
    lanes.count(lane, code_of(lane), call("ZADD", key_of(lane), digits(job.lt_seq), job.id))
    heads[lane.name] = nil
    if lanes.position(lane, job.id) == 0 then
      lanes.review(lane)
      wake_workers()
    end
  end

  function lanes.remove(job)
    local lane = job.lane
    local was_head = lanes.head(lane) == job.id
    lanes.count(lane, code_of(lane), -call("ZREM", key_of(lane), job.id))
    if not was_head then return end
    heads[lane.name] = nil
    if block_of(lane.name) or line_of(lane.name) ~= lines.READY then return lanes.review(lane) end
    -- A ready lane is judged when its turn comes.
    local id, seq = lanes.head(lane)
    if id then
      make_ready(lane, seq)
      lines.open_behind(lane)
    else
      unready(lane)
    end
    place(lane, id and lines.READY)
  end

  -- A ready lane of a gate, of the highest priority there.
  function lanes.peek(gate)
    write_readied()
    local name = lowest(ready_key(gate))[1]
    return name and record.lane(name)
  end

  function lanes.oldest_us(gate)
    write_readied()
    return tonumber(lowest(oldest_key(gate))[2])
  end

  -- The names of the known lanes in a range, which is written as for ZRANGEBYLEX.
  function lanes.named(from, to, most)
    return call("ZRANGE", KEY.LANES, from, to, "BYLEX", "LIMIT", 0, most)
  end

  function lanes.forget(lane)
    call("ZREM", KEY.LANES, lane.name)
    if counts.get(KEY.TENANT_BACKLOG .. lane.tenant, lane.provider) == 0 then turns.forget(lane) end
    rq.remove_queue(lane.name)
  end
end)
