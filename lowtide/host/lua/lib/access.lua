-- Who may use the fleet is not taken back in time by a restore. A tenant or token that was added,
-- changed or taken away since stays so, and the backup adds those that this Redis never knew.
-- include service/api_tokens

local access = {}

local function was_withdrawn(what) return call("SISMEMBER", KEY.WITHDRAWN, what) == 1 end

-- For each key that stays, a function that takes in the backup's, which is at KEY.SCRATCH.
function access.mergers()
  local function ignore() end
  local mergers = { [KEY.WITHDRAWN] = ignore }

  mergers[KEY.TENANT_NAMES] = function()
    for _, name in ipairs(call("ZRANGE", KEY.SCRATCH, 0, -1)) do
      if not was_withdrawn(name) then call("ZADD", KEY.TENANT_NAMES, 0, name) end
    end
  end
  if call("TYPE", KEY.TENANTS).ok ~= "hash" then call("DEL", KEY.TENANTS) end
  mergers[KEY.TENANTS] = function()
    for name, entry in pairs(to_map(call("HGETALL", KEY.SCRATCH))) do
      if not was_withdrawn(name) then call("HSETNX", KEY.TENANTS, name, entry) end
    end
  end
  if call("EXISTS", KEY.FILE_TOKENS, KEY.TOKENS, KEY.WITHDRAWN) == 0 then return mergers end

  mergers[KEY.FILE_TOKENS], mergers[KEY.TOKEN_IDS], mergers[KEY.ISSUED_TOKENS] =
    ignore, ignore, ignore
  mergers[KEY.TOKENS] = function()
    for id, grant in pairs(to_map(call("HGETALL", KEY.SCRATCH))) do
      local tenant = api_tokens.tenant_of(id)
      if tenant and not (was_withdrawn(id) or was_withdrawn(tenant)) then
        api_tokens.put(id, grant)
      end
    end
  end
  return mergers
end
