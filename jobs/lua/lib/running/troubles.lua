-- What only a person can mend at a provider: its holds are told once, however often they recur.
--
-- Refusals are known by their words. As a net under that, agents that fail with the same error
-- before any work, several in a row, count as turned away too.
-- include admission/hold

local troubles = {}
on_first_use(troubles, function()
  local IN_A_ROW, HOLD_MS = 3, 3600000
  -- A hold that comes back later than this after its end is news again.
  local REMEMBERED_MS = 86400000

  local exists, known = once(function(key) return call("EXISTS", key) == 1 end)

  -- Takes note of an outcome, and makes it a refusal if the net catches it.
  function troubles.observe(job, outcome)
    local lane = job.lane
    if outcome.early_error then
      if not troubles.is_repeated(job, outcome.early_error) then return end
      outcome.hold = {
        kind = "repeated_error",
        scope = "account",
        duration_ms = HOLD_MS,
        reason = outcome.error,
      }
      outcome.state, outcome.retry_in_ms, outcome.cost, outcome.tokens = "put_back", nil, 0, 0
    elseif exists(KEY.TROUBLES) then
      if outcome.has_worked then call("HDEL", KEY.TROUBLES, "errors " .. lane.account_scope) end
      if outcome.state ~= "succeeded" or outcome.hold then return end
      for _, scope in ipairs({ lane.provider_scope, lane.account_scope }) do
        -- A job that began before the hold proves nothing.
        if not hold.find(scope) then call("HDEL", KEY.TROUBLES, "told " .. scope) end
      end
    end
  end

  -- An ordinary job needs none of the rest.
  on_first_use(troubles, function()
    local function read(field)
      local found = cjson.decode(call("HGET", KEY.TROUBLES, field) or "{}")
      return (found.until_ms or 0) > now_ms and found or {}
    end

    local function save(field, trouble, duration_ms)
      local kept_ms = duration_ms + REMEMBERED_MS
      trouble.until_ms = now_ms + kept_ms
      call("HSET", KEY.TROUBLES, field, cjson.encode(trouble))
      if call("PTTL", KEY.TROUBLES) < kept_ms then
        call("PEXPIRE", KEY.TROUBLES, digits(kept_ms))
      end
      known[KEY.TROUBLES] = true
    end

    -- `wanted` has kind, duration_ms and reason.
    function troubles.place_hold(scope, wanted, by)
      local is_placed = hold.place(scope, wanted.kind, wanted.duration_ms, by, wanted.reason)
      if not (is_placed and hold.NEEDS_PERSON[wanted.kind]) then return end
      local is_news = read("told " .. scope).cause ~= wanted.kind
      save("told " .. scope, { cause = wanted.kind }, wanted.duration_ms)
      if not is_news then return end
      -- An older dispatcher reads any kind that it does not know as a start, which has these.
      local event =
        { kind = "held", at = digits(now_ms), id = by, description = scope .. " on hold" }
      event.hold = cjson.encode(hold.find(scope))
      call("XADD", KEY.EVENTS, "*", from_map(event))
    end

    function troubles.forget(scope) call("HDEL", KEY.TROUBLES, "told " .. scope, "errors " .. scope) end

    -- Whether the job is the third or later in a row to fail with this error.
    function troubles.is_repeated(job, error)
      local field = "errors " .. job.lane.account_scope
      local streak = read(field)
      if streak.error ~= error then streak = { error = error, jobs = {} } end
      local is_counted = #streak.jobs >= IN_A_ROW
      for _, id in ipairs(streak.jobs) do
        is_counted = is_counted or id == job.id
      end
      if not is_counted then table.insert(streak.jobs, job.id) end
      save(field, streak, HOLD_MS)
      return #streak.jobs >= IN_A_ROW
    end
  end)
end)
