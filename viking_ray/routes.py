"""The HTTP route of each `Engine` operation. The server and the client both read this table."""

import re

PREFIX = "/api/v1/"
UPLOAD = "resources/temp_upload"
WARNING_HEADER = "X-Viking-Warning"  # One for each warning. Unlike the envelope's list, a download has it too.
_ACCOUNT = "admin/accounts/{account_id}"
_USER = _ACCOUNT + "/users/{user_id}"
_SESSION = "sessions/{session_id}"
_SECRETS = "privacy-configs/{category}/{target_key}"

ROUTES = {
    "find": ("POST", "search/find"),
    "search": ("POST", "search/search"),
    "recall": ("POST", "search/recall"),
    "list_searches": ("GET", "search/history"),
    "get_search": ("GET", "search/history/{search_id}"),
    "grep": ("POST", "search/grep"),
    "glob": ("POST", "search/glob"),
    "read": ("GET", "content/read"),
    "abstract": ("GET", "content/abstract"),
    "overview": ("GET", "content/overview"),
    "download": ("GET", "content/download"),
    "convert": ("POST", "content/convert"),
    "write": ("POST", "content/write"),
    "batch_write": ("POST", "content/batch-write"),
    "reindex": ("POST", "content/reindex"),
    "ls": ("GET", "fs/ls"),
    "tree": ("GET", "fs/tree"),
    "stat": ("GET", "fs/stat"),
    "attrs": ("GET", "fs/attrs"),
    "set_tags": ("POST", "fs/attrs/set_tags"),
    "mkdir": ("POST", "fs/mkdir"),
    "rm": ("DELETE", "fs"),
    "mv": ("POST", "fs/mv"),
    "cp": ("POST", "fs/cp"),
    "add_resource": ("POST", "resources"),
    "export_ovpack": ("POST", "pack/export"),
    "import_ovpack": ("POST", "pack/import"),
    "backup_ovpack": ("POST", "pack/backup"),
    "restore_ovpack": ("POST", "pack/restore"),
    "list_tasks": ("GET", "tasks"),
    "get_task": ("GET", "tasks/{task_id}"),
    "cancel_task": ("POST", "tasks/{task_id}/cancel"),
    "list_watches": ("GET", "watches"),
    "get_watch": ("GET", "watches/{task_id}"),
    "update_watch": ("PATCH", "watches/{task_id}"),
    "delete_watch": ("DELETE", "watches/{task_id}"),
    "trigger_watch": ("POST", "watches/{task_id}/trigger"),
    "get_status": ("GET", "system/status"),
    "get_cluster": ("GET", "system/cluster"),
    "scale": ("POST", "system/scale"),
    "wait_processed": ("POST", "system/wait"),
    "check_consistency": ("POST", "system/consistency"),
    "observe_system": ("GET", "observer/system"),
    "observe": ("GET", "observer/{component}"),
    "link": ("POST", "relations/link"),
    "unlink": ("DELETE", "relations/link"),
    "relations": ("GET", "relations"),
    "create_session": ("POST", "sessions"),
    "list_sessions": ("GET", "sessions"),
    "get_session": ("GET", _SESSION),
    "delete_session": ("DELETE", _SESSION),
    "configure_session": ("PATCH", _SESSION + "/config"),
    "add_message": ("POST", _SESSION + "/messages"),
    "batch_add_messages": ("POST", _SESSION + "/messages/batch"),
    "get_session_context": ("GET", _SESSION + "/context"),
    "commit_session": ("POST", _SESSION + "/commit"),
    "extract_session": ("POST", _SESSION + "/extract"),
    "get_session_archive": ("GET", _SESSION + "/archives/{archive_id}"),
    "session_used": ("POST", _SESSION + "/used"),
    "session_stats": ("GET", "stats/" + _SESSION),
    "memory_stats": ("GET", "stats/memories"),
    "add_skill": ("POST", "skills"),
    "list_skills": ("GET", "skills"),
    "find_skills": ("POST", "skills/find"),
    "validate_skill": ("POST", "skills/validate"),
    "get_skill": ("GET", "skills/{name}"),
    "update_skill": ("PUT", "skills/{name}"),
    "delete_skill": ("DELETE", "skills/{name}"),
    "admin_create_account": ("POST", "admin/accounts"),
    "admin_list_accounts": ("GET", "admin/accounts"),
    "admin_get_account": ("GET", _ACCOUNT),
    "admin_delete_account": ("DELETE", _ACCOUNT),
    "admin_set_quota": ("PUT", _ACCOUNT + "/quota"),
    "admin_audit": ("GET", _ACCOUNT + "/audit"),
    "admin_register_user": ("POST", _ACCOUNT + "/users"),
    "admin_list_users": ("GET", _ACCOUNT + "/users"),
    "admin_get_user": ("GET", _USER),
    "admin_remove_user": ("DELETE", _USER),
    "admin_set_role": ("PUT", _USER + "/role"),
    "admin_regenerate_key": ("POST", _USER + "/key"),
    "privacy_categories": ("GET", "privacy-configs"),
    "privacy_keys": ("GET", "privacy-configs/{category}"),
    "privacy_get": ("GET", _SECRETS),
    "privacy_set": ("POST", _SECRETS),
    "privacy_update": ("PATCH", _SECRETS),
    "privacy_delete": ("DELETE", _SECRETS),
    "privacy_versions": ("GET", _SECRETS + "/versions"),
    "privacy_version": ("GET", _SECRETS + "/versions/{version}"),
    "privacy_activate": ("POST", _SECRETS + "/activate"),
}
# Second paths. Those of a watch name it by `to_uri`.
ALIASES = {
    "set_tags": "content/set_tags",
    "reindex": "maintenance/reindex",
    "update_watch": "watches",
    "delete_watch": "watches",
    "trigger_watch": "watches/trigger",
}
# The operations that store nothing, although their method is not GET.
_READING_POSTS = (
    *("find", "search", "recall", "grep", "glob", "find_skills", "validate_skill", "convert"),
    *("export_ovpack", "backup_ovpack", "wait_processed", "check_consistency"),
)
WITH_BODY = ("POST", "PUT", "PATCH")
ACCEPTED = ("admin_delete_account", "admin_remove_user")  # They answer 202.


def has_body(operation: str) -> bool:
    return ROUTES[operation][0] in WITH_BODY or operation == "unlink"


def changes_data(operation: str) -> bool:
    return ROUTES[operation][0] != "GET" and operation not in _READING_POSTS


def parameters_of(route: str) -> list[str]:
    return re.findall("{(.*?)}", route)
