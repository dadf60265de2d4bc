-- A running job's children.
--
-- The last `lt_spawned` in the list of a job's children are those that its present run has asked
-- for, in that order. They alone are what it waits for.
-- include admission/shares
-- include jobs/money/reserving
-- include jobs/relatives/chores
-- include jobs/records/record
-- include jobs/running/reservations

local family = {}
do
  local MOST_DEEP, MOST_JOBS = 5, 20000

  -- From now on the parent's max_cost is for its children too. Their cost is counted even if it
  -- has none, since a person may give it one later.
  local function share_max_cost(parent, reservation)
    local scope, demand = "family:" .. parent.id, reservation.demand
    if (parent.lt_shares or ""):find(scope, 1, true) then
      return reservation.max_cost and shares.set_limit(scope, reservation.max_cost)
    end
    reservation.spent_before = record.spent_since_asked(parent)
    local money = reserving.describe(reservation)
    shares.open(scope, {
      job = parent.id,
      limit = reservation.max_cost,
      spent = money.spent,
      reserved = money.reserved,
      in_flight = money.in_flight,
    })
    demand.shares = demand.shares or {}
    table.insert(demand.shares, scope)
    reservations.save(parent.id, reservation)
    record.set(parent, { lt_shares = table.concat(demand.shares, " ") })
  end

  -- For the retry of a child that a max_cost above it has stopped: one that is used up, or that its
  -- error names. One grant serves all that had been stopped by then. Returns what was done, in words.
  function family.grant_afresh(job)
    for id in (job.lt_needs_person and job.lt_shares or ""):gmatch("family:(%S+)") do
      local scope, error = "family:" .. id, job.lt_error or ""
      local left = id ~= job.id and error:find("max_cost") and shares.left({ scope })
      local is_its_cap = left and (left <= 0 or error:find(id, 1, true))
      if is_its_cap and shares.grant_afresh(scope, tonumber(job.lt_ended)) then
        return "the max_cost of job " .. id .. " is granted afresh"
      end
    end
  end

  local IS_OVER = "the job is over, or is being canceled"

  local function find_parent(asker)
    local reservation, parent = reservations.find(asker.job), record.load(asker.job)
    local is_running = parent and reservation and reservation.fence == asker.execution
    return is_running and not parent.lt_stop and parent, reservation
  end

  local function list_last(parent, id)
    record.set(parent, {
      lt_children = call("RPUSH", KEY.CHILDREN .. parent.id, id),
      lt_spawned = (parent.lt_spawned or 0) + 1,
    })
  end

  -- For a child that an earlier run has spawned, or whose request was sent twice. Returns nil, or
  -- why it may not be.
  function family.adopt_again(asker, id)
    local parent, key = find_parent(asker), KEY.CHILDREN .. asker.job
    if not parent then return IS_OVER end
    if parent.lt_spawned and call("LPOS", key, id, "RANK", -1, "MAXLEN", parent.lt_spawned) then
      return nil
    end
    call("LREM", key, 1, id)
    list_last(parent, id)
    if record.load(id).state == "canceled" then chores.add("revive", id) end
  end

  -- Makes a job that is about to be stored the child of `asker` {job, execution}, by adding to
  -- its fields. Returns nil, or why it may not be.
  function family.adopt(asker, id, fields)
    local parent, reservation = find_parent(asker)
    if not parent then return IS_OVER end
    local depth, root = (parent.lt_depth or 0) + 1, parent.lt_root or parent.id
    if depth > MOST_DEEP then return "a family may be " .. MOST_DEEP .. " generations deep" end
    local first = record.load(root)
    if first and (first.lt_descendants or 0) >= MOST_JOBS then
      return "a job may have " .. MOST_JOBS .. " descendants"
    end
    if first then record.set(first, { lt_descendants = (first.lt_descendants or 0) + 1 }) end
    share_max_cost(parent, reservation)
    list_last(parent, id)
    fields.lt_parent, fields.lt_root, fields.lt_depth = parent.id, root, depth
    fields.lt_shares, fields.lt_batch = parent.lt_shares, parent.lt_batch
    fields.group_id = parent.batch
  end
end
