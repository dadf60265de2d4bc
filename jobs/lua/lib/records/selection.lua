-- The jobs that match some selectors, the latest to change first, in bounded steps.
-- include jobs/records/record

local selection = {}
do
  local MOST_LOOKED_AT, READ_AHEAD = 500, 20

  -- Lua compares text by the server's locale, and a sorted set by its bytes.
  local function is_less(a, b)
    for i = 1, math.min(#a, #b) do
      if a:byte(i) ~= b:byte(i) then return a:byte(i) < b:byte(i) end
    end
    return #a < #b
  end

  local function work_facets(wanted)
    local prefix = "work " .. (wanted.provider and wanted.provider .. " " or "")
    local kind = wanted.tenant and (wanted.tenant == "default" and "default" or "named")
    local facets = {}
    for _, facet in
      ipairs(call("ZRANGE", KEY.INDEXES, "[" .. prefix, "(" .. prefix .. "~", "BYLEX"))
    do
      local handler, its_kind = facet:match("(%S+) (%S+)$")
      if (wanted.handler or handler) == handler and (kind or its_kind) == its_kind then
        facets[#facets + 1] = facet
      end
    end
    return facets
  end

  -- Each choice is a list of facets, whose indexes together hold every job that matches.
  local function choices(wanted)
    if wanted.batch then return { { "batch " .. wanted.batch } }, true end
    local found = {}
    if wanted.provider or wanted.handler or wanted.tenant then found[1] = work_facets(wanted) end
    if (wanted.tenant or "default") ~= "default" then found[2] = { "tenant " .. wanted.tenant } end
    return found
  end

  -- The sorted sets to read: of all that would do, those with the fewest entries.
  local function sources_for(wanted)
    local sources, found, is_forced = {}, choices(wanted)
    local is_for_person = wanted.needs_person and not is_forced
    if is_for_person then return { { key = KEY.NEEDS_PERSON } } end
    for _, state in ipairs(wanted.states) do
      local best = { record.index(state) }
      local least = is_forced and math.huge or call("ZCARD", best[1])
      local is_indexed = is_forced or state ~= "running"
      for _, facets in ipairs(is_indexed and least > 0 and found or {}) do
        local keys, size = {}, 0
        for _, facet in ipairs(facets) do
          local count = call("ZCARD", indexes.key(state, facet))
          keys[#keys + 1], size = count > 0 and indexes.key(state, facet) or nil, size + count
        end
        if size < least then
          best, least = keys, size
        end
      end
      for _, key in ipairs(best) do
        sources[#sources + 1] = { key = key, state = state }
      end
    end
    return sources
  end

  -- How many entries come before the first that lies past the place. Jobs that moved in one
  -- script share a score, and stand by their ids.
  local function rank_past(key, place)
    local low = call("ZCOUNT", key, "(" .. place.score, "inf")
    local high = low + call("ZCOUNT", key, place.score, place.score)
    while low < high do
      local middle = math.floor((low + high) / 2)
      if is_less(call("ZRANGE", key, middle, middle, "REV")[1], place.id) then
        high = middle
      else
        low = middle + 1
      end
    end
    return low
  end

  local function advance(source)
    source.at = (source.at or 0) + 2
    if not source.page or source.at > 2 * READ_AHEAD then
      local last = source.rank + READ_AHEAD - 1
      source.page = call("ZRANGE", source.key, source.rank, last, "REV", "WITHSCORES")
      source.rank, source.at = last + 1, 2
    end
    source.id, source.score = source.page[source.at - 1], tonumber(source.page[source.at])
  end

  local function latest(sources)
    local best
    for _, source in ipairs(sources) do
      local is_later = source.id
        and (
          not best
          or source.score > best.score
          or (source.score == best.score and is_less(best.id, source.id))
        )
      if is_later then best = source end
    end
    return best
  end

  local FIELDS = { "origin", "lt_handler", "group_id", "lt_needs_person", "lt_borrowers" }

  local function matches(id, wanted)
    local is_narrowed = wanted.provider or wanted.tenant or wanted.handler or wanted.batch
    if not (is_narrowed or wanted.needs_person) then return true end
    local origin, handler, batch, needs_person, borrowers =
      unpack(redis.pcall("HMGET", rq.key("job", id), unpack(FIELDS)))
    local lane = origin and record.lane(origin)
    local is_borrowed = borrowers
      and wanted.batch
      and (" " .. borrowers .. " "):find(" " .. wanted.batch .. " ", 1, true)
    return lane
      and (wanted.provider or lane.provider) == lane.provider
      and (wanted.tenant or lane.tenant) == lane.tenant
      and (wanted.handler or handler) == handler
      and (not wanted.batch or is_borrowed or (wanted.batch == batch and not lane.is_stock))
      and (needs_person or not wanted.needs_person)
  end

  -- `wanted` has states, and may have needs_person, provider, tenant, handler, batch and since_us.
  -- Calls `take(id, state, score)` for at most `count` jobs past `place` {score, id}. Returns the
  -- place to go on from, or nil at the end.
  function selection.step(wanted, place, count, take)
    local sources = sources_for(wanted)
    for _, source in ipairs(sources) do
      source.rank = place and rank_past(source.key, place) or 0
      advance(source)
    end
    for _ = 1, MOST_LOOKED_AT do
      local source = latest(sources)
      if not source or source.score < (tonumber(wanted.since_us) or 0) then return nil end
      if count == 0 then break end
      place = { score = source.page[source.at], id = source.id }
      if matches(source.id, wanted) then
        take(source.id, source.state, place.score)
        count = count - 1
      end
      advance(source)
    end
    return place
  end
end
