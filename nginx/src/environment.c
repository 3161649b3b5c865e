/*
 * nginx clears the environment before a worker starts. These keep the variables that the library
 * reads, as the directive `env` would.
 */

#include "ngx_http_tidegate.h"

static const char *const READ_BY_LIBRARY[] = {
    /* Whether the platform freezes a process between requests. */
    "AWS_LAMBDA_FUNCTION_NAME", "FUNCTION_TARGET", "K_SERVICE", "VERCEL", "KUBERNETES_SERVICE_HOST",
    /* Whether a host or a process is a node. */
    "TIDEGATE_NODE",
    /* Which certificates the system trusts. */
    "SSL_CERT_FILE", "SSL_CERT_DIR"};

static ngx_int_t keep(ngx_conf_t *cf, const char *name, size_t length) {
    ngx_core_conf_t *core = (ngx_core_conf_t *)ngx_get_conf(cf->cycle->conf_ctx, ngx_core_module);
    ngx_str_t *kept = core->env.elts;
    for (ngx_uint_t i = 0; i < core->env.nelts; i++) {
        if (kept[i].len == length && ngx_strncmp(kept[i].data, name, length) == 0) return NGX_OK;
    }
    u_char *copy = ngx_pnalloc(cf->pool, length + 1);
    ngx_str_t *entry = copy ? ngx_array_push(&core->env) : NULL;
    if (!entry) return NGX_ERROR;
    ngx_cpystrn(copy, (u_char *)name, length + 1);
    *entry = (ngx_str_t){length, copy};
    return NGX_OK;
}

ngx_int_t tg_keep_environment(ngx_conf_t *cf, const char *store) {
    for (size_t i = 0; i < sizeof READ_BY_LIBRARY / sizeof *READ_BY_LIBRARY; i++) {
        if (keep(cf, READ_BY_LIBRARY[i], strlen(READ_BY_LIBRARY[i])) != NGX_OK) return NGX_ERROR;
    }
    static const char option[] = "secret_env=";
    for (const char *name = store; (name = strstr(name, option));) {
        name += sizeof option - 1;
        if (keep(cf, name, strcspn(name, "&")) != NGX_OK) return NGX_ERROR;
    }
    return NGX_OK;
}
