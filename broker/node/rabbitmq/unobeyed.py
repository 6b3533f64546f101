"""RabbitMQ's keys that Leveret does not obey, and what becomes of each.

A key that no area reads and that is not listed here counts as misspelt. When a feature arrives,
its keys move from here into an area of their own.
"""

from typing import Literal, NamedTuple

from broker.node.rabbitmq.tls import SECTIONS as TLS


class Verdict(NamedTuple):
    """Says whether a key is only logged or stops the start, and why."""

    outcome: Literal["info", "warning", "stop"]
    reason: str
    harmless: tuple[str, ...] = ()  # Values that ask for what Leveret does anyway.


def _weakens(what: str, *harmless: str) -> Verdict:
    return Verdict("stop", f"cannot be obeyed, since Leveret {what}", harmless)


def _absent(what: str, *harmless: str) -> Verdict:
    return Verdict("warning", f"ignored, since Leveret {what}", harmless)


_SOCKET_OPTIONS = (
    "{backlog,nodelay,buffer,delay_send,dontroute,exit_on_close,fd,keepalive,port,priority,recbuf,"
    "sndbuf,tos,send_timeout,send_timeout_close,linger.on,linger.timeout,high_watermark,"
    "low_watermark,high_msgq_watermark,low_msgq_watermark}"
)
_HTTP_SERVERS = (
    "{management.tcp,management.ssl,management.listener.server,prometheus.tcp,prometheus.ssl}"
)
_PLUGINS, _WEB = "{,stream.,mqtt.,stomp.}", "web_{mqtt,stomp}"
_LOG_CATEGORIES = "log.{connection,channel,mirroring,queue,federation,upgrade,ra,user}"

_OAUTH_SERVERS = "auth_oauth2{,.resource_servers.*}"
_OAUTH_CONSOLES = "management{,.oauth_resource_servers.*}"
_BACKEND_TLS = "auth_{{ldap,http}.ssl_options,oauth2{,.oauth_providers.*}.https}"

_ERLANG_TUNING = f"""
    {_PLUGINS}tcp_listen_options {_PLUGINS}tcp_listen_options.{_SOCKET_OPTIONS}
    {_WEB}.{{tcp,ssl}}.backlog {_WEB}.{{cowboy_opts.*,use_file_handle_cache}}
    {_WEB}.num_acceptors.{{tcp,ssl}} {_WEB}.ws_opts.{{compress,idle_timeout}}
    {_PLUGINS}num_acceptors.{{tcp,ssl}} socket_writer.gc_threshold erlang.K hipe_compile
    net_ticktime cluster_keepalive_interval distribution.listener.port_range.max
    {{,management.}}delegate_count default_worker_pool_size vhost_restart_strategy
    background_gc_{{enabled,target_interval}} memory_monitor_interval
    vm_memory_high_watermark_paging_ratio vm_memory_calculation_strategy
    collect_statistics collect_statistics_interval
    mnesia_table_loading_retry_{{timeout,limit}}
    metadata_store.khepri.{{default_timeout,snapshot_interval}}
    message_store_shutdown_timeout queue_index_embed_msgs_below
    mirroring_sync_{{batch_size,max_throughput}} classic_queue.default_version
    quorum_queue.{{,wal_,segment_}}compute_checksums quorum_queue.commands_soft_limit
    quorum_queue.{{compress_mem_tables,max_append_entries_rpc_batch_size,snapshot_chunk_size}}
    quorum_queue.{{wal,segment}}_max_{{entries,size_bytes}} quorum_queue.wal_max_batch_size
    raft.{{segment_max_entries,snapshot_chunk_size}}
    raft.wal_{{max_size_bytes,max_entries,hibernate_after,max_batch_size}}
    raft.adaptive_failure_detector.{{poll_interval,scaling_factor}}
    raft.adaptive_failure_detector.{{heartbeat_interval,detection_threshold}}
    sysmon_handler.thresholds.busy_{{processes,ports}}
    sysmon_handler.triggers.{{,distribution_}}port
    sysmon_handler.triggers.process.{{garbage_collection,long_scheduled_execution,heap_size}}
    credentials_obfuscation.{{enabled,cipher,hash,iterations}}
    stream.{{initial_credits,credits_required_for_unblocking,read_ahead,read_ahead_limit}}
    stream.replication.{{address_family,port_range.min,port_range.max}}
    log.{{summarize_process_state,error_logger_format_depth}}
    definitions.hashing.algorithm management.db_cache_multiplier
    management.sample_retention_policies.*.* prometheus.ssl.backlog management.ssl.backlog
    {_HTTP_SERVERS}.{{compress,max_keepalive}}
    {_HTTP_SERVERS}.{{idle,inactivity,request,shutdown}}_timeout
    cluster_formation.{{node_type,registration.enabled,internal_lock_retries}}
    cluster_formation.{{lock_retry_limit,lock_retry_timeout}}
    cluster_formation.discovery_retry_{{limit,interval}}
    cluster_formation.randomized_startup_delay_range.{{min,max}}
    {TLS}.{{log_alert,log_level,bypass_pem_cache,honor_ecc_order}}
"""

_FIXED = f"""
    ssl_options management.listener.ssl_opts ssl_allow_poodle_attack ssl_handshake_timeout
    {TLS}.{{honor_cipher_order,client_renegotiation,secure_renegotiate,reuse_sessions,dh,dhfile}}
    {{,stream.}}initial_frame_max stream.ssl_cert_login consumer_disconnected_timeout
    queue_{{master,leader}}_locator deprecated_features.permit.*
    cluster_partition_handling.pause_if_all_down.{{recover,nodes.*}}
    quorum_queue.continuous_membership_reconciliation.{{enabled,interval,trigger_interval}}
    management.{{rates_mode,disable_stats,enable_queue_totals,require_auth_for_api_reference}}
    management.headers.{{content_type_options,xss_protection,frame_options,referrer_policy}}
    management.csp.policy management.http.hide_allow_header management.credential_encryption_secret
    management.definitions.require_json_extension
    management_agent.disable_metrics_collector management.http.max_body_size
    log.{{console,file}}.formatter.{{time_format,level_format,single_line,plaintext.format}}
    log.{{console,file}}.formatter.json.{{field_map,verbosity_map}}
    log.console.use_colors log.console.color_esc_seqs.* log.file.rotation.compress
    product.version motd_file
    auth_ldap.{{connection_pool_size,idle_timeout,log}} auth_http.connection_timeout
    auth_cache.cache_module ssl_options.crl_sources.*.timeout
"""

VERDICTS = {
    _ERLANG_TUNING: Verdict("info", "ignored, since they only tune Erlang or RabbitMQ's internals"),
    _FIXED: Verdict("info", "ignored, since Leveret has a fixed behaviour in their place"),
    # Without these, a node would let in or allow more than its operator believes.
    f"{_OAUTH_SERVERS}.scope_pattern_syntax": _weakens("reads scopes as wildcards", "wildcard"),
    f"{_BACKEND_TLS}.crl_check": _weakens("checks only clients against revocation lists", "false"),
    f"{_BACKEND_TLS}.{{cert,key,key.*,psk_identity}}": _weakens("reads only certfile and keyfile"),
    "management.login_session_timeout": _weakens("ends a console's login only with its tab"),
    "{management,web_mqtt,web_stomp}.hsts.policy": _weakens("sends no such header"),
    "management.restrictions.{operator_policy_changes,quorum_queue_replica_operations}.disabled": (
        _weakens("lets administrators do this", "false")
    ),
    "credential_validator.validation_backend": _weakens(
        "has no rules for passwords", "rabbit_credential_validator_accept_everything"
    ),
    "credential_validator.{min_length,regexp}": _weakens("has no rules for passwords"),
    f"{TLS}.{{cert,key.*,psk_identity}}": _weakens("reads only certfile and keyfile"),
    "trust_store.**": _weakens("trusts clients only by their CA"),
    "definitions.https.url definitions.tls.**": _weakens("imports only local files"),
    "{raft,stream}.data_dir": _weakens("keeps everything in --data-dir"),
    "prevent_startup_if_node_was_reset": _weakens(
        "refills an emptied node from its peers", "false"
    ),
    # The rest only lose a convenience.
    f"{_OAUTH_SERVERS}.resource_server_type": _absent("takes rights only from scopes"),
    f"{_OAUTH_CONSOLES}.oauth_{{response_type,initiated_logon_type}}": _absent(
        "begins the console's login itself, and asks for a code", "code", "sp_initiated"
    ),
    f"{_BACKEND_TLS}.hostname_verification": _absent("checks a backend's host name", "wildcard"),
    f"{_BACKEND_TLS}.**": _absent("uses OpenSSL's defaults towards login backends"),
    "auth_http.authorization_failure_disclosure": _absent("shows no backend's reasons", "false"),
    "message_interceptors.** channel_interceptor.priorities.*": _absent("has no interceptors"),
    "{management,prometheus}.{tcp,ssl}.max_connections "
    "{,web_}{mqtt,stomp}.max_connections web_{mqtt,stomp}.ws_opts.max_frame_size "
    "stomp.max_frame_size_unauthenticated "
    "stream.max_{connections,super_stream_partitions,uncompressed_sub_entry_batch_size}": _absent(
        "has limits of its own on these"
    ),
    "quorum_queue.member_placement_tag": _absent("spreads replicas by --zone"),
    "{management_agent,prometheus}.filter_aggregated_queue_metrics_pattern": _absent(
        "counts every queue in its totals"
    ),
    "mqtt.message_interceptors.**": _absent("has no interceptors"),
    "mqtt.{durable_queue_type,retained_message_store,retained_message_store_dets_sync_interval}": (
        _absent("always replicates MQTT's sessions and retained messages")
    ),
    "mqtt.mailbox_soft_limit": _absent("limits a QoS 0 subscriber's backlog by its bytes"),
    "shovel.**": _absent("takes a shovel's keys only from its parameter"),
    "federation.**": _absent("takes a link's keys only from its upstream"),
    "event_exchange.protocol": _absent("publishes events with AMQP 0-9-1 headers"),
    "{tracing,amqp_client,amqp10_client}.** runtime_parameters.limits.*": _absent(
        "lacks that plugin"
    ),
    "cluster_formation.{aws,consul,etcd,k8s,proxy}.** aws.prefer_imdsv2": _absent(
        "finds its peers only by a list or by DNS"
    ),
    "cluster_formation.node_cleanup.{interval,only_log_warning} "
    "quorum_queue.continuous_membership_reconciliation.auto_remove": _absent(
        "forgets a node only when it is told to"
    ),
    "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration": _absent(
        "compares the type of a redeclared queue", "false"
    ),
    "queue_types.{classic,quorum,stream}.enabled": _absent("allows every type of queue", "true"),
    "exchange_types.local_random.enabled": _absent("lacks that type of exchange", "false"),
    "reverse_dns_lookups": _absent("shows clients by their addresses", "false"),
    "{cluster,node}_tags.*": _absent("has no such tags"),
    "management.http_log_dir http_dispatch.access_log_dir": _absent(
        "keeps no log of HTTP requests"
    ),
    "log.{exchange,journald,syslog} log.{exchange,journald,syslog}.**": _absent(
        "logs only to the console and to a file", "false"
    ),
    f"{_LOG_CATEGORIES}.{{level,file,rotation.*}} log.default.rotation.*": _absent(
        "has one level and one file for all of its log"
    ),
}
