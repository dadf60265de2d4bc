-- Drops the index entries of jobs whose records expired or were lost, which could not say where
-- they were listed. After a new policy, ranks the tenants by its budgets.
-- include admission/budget
-- include jobs/records/record

local index_upkeep = {}
do
  local MOST_DROPPED, MOST_FACETS, MOST_RANKED = 100, 2, 50

  -- A stale entry comes to be the oldest in time. Returns whether there may be more of them.
  local function trim(state, facet)
    local key = indexes.key(state, facet)
    for _ = 1, MOST_DROPPED do
      local id = call("ZRANGE", key, 0, 0)[1]
      if not id or call("ZSCORE", record.index(state), id) then return false end
      call("ZREM", key, id)
    end
    return true
  end

  -- Returns whether some are left.
  local function rank_tenants(state)
    local revision, cursor = (state.ranked or ""):match("(%S+) ?(%d*)")
    if policy.problem or revision == policy.revision and cursor == "" then return false end
    cursor = revision == policy.revision and cursor or "0"
    local spent = budget.spent_key("monthly")
    local page = call("HSCAN", spent, cursor, "MATCH", "tenant:*", "COUNT", MOST_RANKED)
    for scope in pairs(to_map(page[2])) do
      budget.rank(scope, true)
    end
    state.ranked = policy.revision .. (page[1] == "0" and "" or " " .. page[1])
    return page[1] ~= "0"
  end

  -- `state` keeps the place among the tenants and the facets. Returns whether work is left.
  function index_upkeep.step(state)
    if rank_tenants(state) then return true end
    local from = "(" .. (state.facet_cursor or "")
    local facets = call("ZRANGE", KEY.INDEXES, from, "+", "BYLEX", "LIMIT", 0, MOST_FACETS)
    for _, facet in ipairs(facets) do
      local keys = {}
      for _, name in ipairs(facet:find("^batch ") and indexes.OPEN or indexes.STATES) do
        if trim(name, facet) then return true end
        keys[#keys + 1] = indexes.key(name, facet)
      end
      if call("EXISTS", unpack(keys)) == 0 then call("ZREM", KEY.INDEXES, facet) end
      state.facet_cursor = facet
    end
    if #facets < MOST_FACETS then state.facet_cursor = "" end
    return false
  end
end
