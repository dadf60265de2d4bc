#!lua flags=no-writes
-- Read some tenants, with what they have spent.
-- Request  names; optionally most and after, to add so many of those set at run time, by name;
--          with_tokens
-- Reply    for each that has an entry: name, entry, is_in_file, daily, monthly, and grants by id
-- include admission/budget
-- include service/api_tokens

local function describe(name)
  local scope, grants = "tenant:" .. name, {}
  local entry = policy.entry(scope) or policy.run_time_entry(name)
  for _, id in ipairs(request.with_tokens and api_tokens.issued_to(name) or {}) do
    grants[id] = call("HGET", KEY.TOKENS, id) or nil
  end
  return entry
    and {
      name = name,
      entry = entry,
      is_in_file = call("HEXISTS", KEY.POLICY, scope) == 1,
      daily = budget.describe(scope, "daily"),
      monthly = budget.describe(scope, "monthly"),
      grants = grants,
    }
end

return reply(function()
  local found, from = {}, "(" .. (request.after or "")
  local page = call("ZRANGE", KEY.TENANT_NAMES, from, "+", "BYLEX", "LIMIT", 0, request.most or 0)
  for _, names in ipairs({ request.names, page }) do
    for _, name in ipairs(names) do
      found[#found + 1] = describe(name) or nil
    end
  end
  return found
end)
