-- Jobs by what people select them by. Each index is the part of a state's index that has one
-- facet, with the same scores:
--
--   work PROVIDER HANDLER KIND   every job; KIND is "default" if that is its tenant, else "named"
--   tenant NAME                  the jobs of a named tenant
--   batch NAME                   the jobs of a batch, with those that it has borrowed
--
-- So a plain job costs one entry. Running jobs are no more than the fleet has slots, so they are
-- indexed only by batch. Indexes only say where to look; the record decides.
-- include store/gathered

local indexes = {
  OPEN = { "waiting", "running", "tracking" },
  STATES = {
    "waiting",
    "running",
    "tracking",
    "succeeded",
    "failed",
    "canceled",
    "expired",
    "unknown",
  },
}
do
  function indexes.key(state, facet) return KEY.INDEX .. state .. " " .. facet end

  -- The names of a job's own batch and of those that have borrowed it, between spaces; or nil.
  function indexes.batches_of(job)
    return job.lt_borrowers and (job.batch or "") .. " " .. job.lt_borrowers or job.batch
  end

  local function facets_of(state, lane, handler, batches)
    local facets = {}
    if state ~= "running" then
      local is_named = lane.tenant ~= "default"
      local kind = is_named and " named" or " default"
      facets[1] = "work " .. lane.provider .. " " .. (handler or ".") .. kind
      facets[2] = is_named and "tenant " .. lane.tenant or nil
    end
    for name in (batches or ""):gmatch("%S+") do
      facets[#facets + 1] = "batch " .. name
    end
    return facets
  end

  -- The jobs that move one after another are mostly alike, so the keys of the last are kept.
  local last_of = {}
  local is_registered = per_run()

  local function keys_of(job, state, lane, handler)
    local keys, batch = last_of[state], job.lt_borrowers and indexes.batches_of(job) or job.batch
    if keys and keys.lane == lane and keys.handler == handler and keys.batch == batch then
      return keys
    end
    keys = { lane = lane, handler = handler, batch = batch, registering = {} }
    for i, facet in ipairs(facets_of(state, lane, handler, batch)) do
      keys[i] = indexes.key(state, facet)
      add_pair(keys.registering, "0", facet)
    end
    last_of[state] = keys
    return keys
  end

  -- A job's lane and handler may change before it moves, so it remembers those that it is under.
  function indexes.note(job)
    job.indexed_lane, job.indexed_handler = job.lane, job.lt_handler
  end

  function indexes.add(job, state, score)
    indexes.note(job)
    local keys = keys_of(job, state, job.lane, job.lt_handler)
    for i = 1, #keys do
      gathered.write("ZADD", keys[i], score, job.id)
    end
    if keys[1] and not is_registered[keys] then
      is_registered[keys] = call("ZADD", KEY.INDEXES, unpack(keys.registering))
    end
  end

  function indexes.remove(job, state)
    local keys = keys_of(job, state, job.indexed_lane or job.lane, job.indexed_handler)
    for i = 1, #keys do
      gathered.write("ZREM", keys[i], job.id)
    end
  end
end
