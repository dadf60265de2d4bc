-- What `status` knows of the waiting jobs without looking at them: how many wait for what, and
-- since when the oldest could have run.
--
-- Both are kept under a lane's `backlog_name`, which it shares with the lanes that an account's
-- rules and the peak rule treat alike. `status` asks those rules afresh, so here the jobs that they
-- stop count as "ready".
-- include admission/rules
-- include jobs/records/record

local backlog = {}
do
  local MOST_NOTED = 20

  -- `code` is "ready", or that of a reason.
  function backlog.count(lane, code, change)
    counts.add(KEY.BACKLOG .. lane.provider, lane.backlog_name .. " " .. code, change)
  end

  function backlog.count_for_tenant(lane, change)
    counts.add(KEY.TENANT_BACKLOG .. lane.tenant, lane.provider, change)
  end

  -- Lanes that are yet to be written. A claim notes the same one again with every job that it
  -- takes.
  local runnable = per_run()

  local function write_runnable()
    for lane, since_us in pairs(runnable) do
      call("ZADD", KEY.OLDEST .. lane.backlog_name, "GT", digits(since_us), lane.name)
    end
  end

  function backlog.note_runnable(lane, since_us)
    if since_us <= (runnable[lane] or -1) then return end
    runnable[lane], at_end.runnable = since_us, write_runnable
  end

  function backlog.note_not_runnable(lane)
    runnable[lane] = nil
    call("ZREM", KEY.OLDEST .. lane.backlog_name, lane.name)
  end

  function backlog.of_tenant(tenant, provider)
    return counts.get(KEY.TENANT_BACKLOG .. tenant, provider)
  end

  -- A lane that can stand for all those of a field, and the field's code.
  local function parse(field)
    local account, kind, code = field:match("^([^.]+%.[^.]+)%.(%a+) (.+)$")
    return record.lane(account .. ".default.0" .. (kind == "peak" and ".peak" or "")), code
  end

  -- Such a lane -> code -> how many jobs.
  function backlog.by_account(provider)
    local found = {}
    for field, count in pairs(counts.all(KEY.BACKLOG .. provider)) do
      local lane, code = parse(field)
      found[lane] = found[lane] or {}
      found[lane][code] = count
    end
    return found
  end

  -- Notes when a rule last stopped an account's jobs on purpose, so that waiting for the cheap
  -- hours does not count as being stuck once they come. It looks at `stock`, if given, and at a
  -- few accounts picked by chance, so what stops the whole provider is noted for them all.
  -- Returns whether any job waits.
  function backlog.note_shut(provider, stock)
    local key, some = KEY.SHUT .. provider, {}
    for _, field in ipairs(call("HRANDFIELD", KEY.BACKLOG .. provider, MOST_NOTED)) do
      some[(parse(field))] = true
    end
    if stock then some[stock] = true end
    for lane in pairs(some) do
      for _, blocker in ipairs(rules.check_account(rules.check_provider({}, provider), lane)) do
        if blocker.code == "paused" then pause.notice(blocker.scope) end
        if not blocker.is_brief then
          local is_own = blocker.scope == lane.account_scope
          call("HSET", key, is_own and lane.backlog_name or lane.line_prefix, now_ms)
        end
      end
    end
    if not next(some) then call("DEL", key) end
    return next(some) ~= nil
  end

  -- Since when the oldest job that is counted with this lane's could have run; nil if none could.
  -- A stock lane's head is not noted here, so its caller gives that job's `since_us`.
  function backlog.runnable_since_ms(lane, since_us)
    since_us = since_us or call("ZRANGE", KEY.OLDEST .. lane.backlog_name, 0, 0, "WITHSCORES")[2]
    if not since_us then return nil end
    local shut = call("HMGET", KEY.SHUT .. lane.provider, lane.backlog_name, lane.line_prefix)
    return math.max(math.floor(since_us / 1000), tonumber(shut[1]) or 0, tonumber(shut[2]) or 0)
  end
end
