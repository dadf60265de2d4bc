-- Whose work something is: a provider, an account and a tenant, with the scope of each.
-- include store/base

local PROVIDER_SCOPE = cached(function(name) return "provider:" .. name end)
local TENANT_SCOPE = cached(function(name) return "tenant:" .. name end)

local function scopes_of(provider, account, tenant)
  return {
    provider = provider,
    account = account,
    tenant = tenant,
    provider_scope = PROVIDER_SCOPE[provider],
    account_scope = "account:" .. provider .. ":" .. account,
    tenant_scope = TENANT_SCOPE[tenant],
  }
end
