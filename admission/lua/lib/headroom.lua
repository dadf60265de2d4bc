-- Rule: a model's calls stay within what its provider's replies say is left of its rate limits.
--
-- No reply says how a limit fills up again, evenly or all at once, only by when. So nothing is taken
-- to have come back before then. After that, calls go one by one, until a reply says how much has.
--
-- `draws` are what a call counts as, by the kind of limit: always `requests`, and kinds of tokens.
-- For each kind, the state has `sent`, the sum of all draws, and `open`, that of the calls in
-- flight. Its `limits` are absent until a reply has come.
-- include store/base

local headroom = {}
do
  local KEPT_MS, MINUTE_MS = 900000, 60000
  local FIRST_CALLS, LOOK_AGAIN_MS = 4, 50

  local read = once(function(key)
    local json = call("GET", key)
    return json and cjson.decode(json) or { since = now_ms, sent = {}, open = {}, heard = 0 }
  end)

  local function state_of(provider, model, will_change)
    local key = KEY.HEADROOM .. provider .. " " .. model
    local state = read(key)
    if will_change then
      at_end[key] = function() call("SET", key, cjson.encode(state), "PX", KEPT_MS) end
    end
    return state
  end

  local function blocker(provider, cause, wait_ms)
    local scope = "provider:" .. provider
    return { code = "rate", cause = cause, scope = scope, is_brief = true, wait_us = wait_ms * 1000 }
  end

  function headroom.check(blockers, provider, model, draws)
    local state = state_of(provider, model)
    -- A first reply may take minutes, so the calls that may be in flight double every second.
    local most = FIRST_CALLS * 2 ^ math.max(0, (now_ms - state.since) / 1000)
    if not state.limits and (state.open.requests or 0) + 1 > most then
      blockers[#blockers + 1] = blocker(provider, "unstated", LOOK_AGAIN_MS)
    end
    for kind, it in pairs(state.limits or {}) do
      if (draws[kind] or 0) > math.max(it.left, 0) and now_ms < it.opens_ms then
        -- Any reply may tell of more, so the end of the wait is known only if none is awaited.
        local wait_ms = state.open.requests > 0 and LOOK_AGAIN_MS or it.opens_ms - now_ms
        local found = blocker(provider, "stated", wait_ms)
        found.limit, found.of = it.limit, kind:gsub("-", " ")
        blockers[#blockers + 1] = found
      end
    end
  end

  -- Returns what `learn` needs to know of this moment.
  function headroom.draw(provider, model, draws)
    local state = state_of(provider, model, true)
    local drawn = { since = state.since, draws = draws, sent = {}, open = {} }
    for kind, amount in pairs(draws) do
      drawn.open[kind] = state.open[kind] or 0
      drawn.sent[kind] = (state.sent[kind] or 0) + amount
      state.open[kind], state.sent[kind] = drawn.open[kind] + amount, drawn.sent[kind]
      local it = state.limits and state.limits[kind]
      if it then
        local gap_ms = math.ceil(MINUTE_MS * math.min(1, amount / it.limit))
        if amount > it.left then it.opens_ms = now_ms + gap_ms end
        it.left = it.left - amount
      end
    end
    return drawn
  end

  -- For the end of a call. `stated` has limit, remaining and reset_ms for each kind that its reply
  -- told of. It is nil if there was no reply that could tell.
  function headroom.learn(provider, model, drawn, stated)
    if state_of(provider, model).since ~= drawn.since then return end
    local state = state_of(provider, model, true)
    for kind, amount in pairs(drawn.draws) do
      state.open[kind] = state.open[kind] - amount
    end
    -- A slow reply has old news.
    if not stated or drawn.sent.requests < state.heard then return end
    local limits = {}
    for kind, said in pairs(stated) do
      -- The provider had not counted the calls that were sent later. It has probably counted
      -- those that were in flight, but this one may have overtaken them.
      local likely = said.remaining - (state.sent[kind] - drawn.sent[kind])
      local sure, known = likely - drawn.open[kind], state.limits and state.limits[kind]
      local left = known and math.max(sure, math.min(known.left, likely)) or sure
      limits[kind] = { limit = said.limit, left = left, opens_ms = now_ms + said.reset_ms }
    end
    state.limits, state.heard = limits, drawn.sent.requests
  end
end
