"""Names of files that hold credentials. Imports skip them, and one that is written is stored but never indexed."""

import re

_COMMON_SUFFIXES = (".md", ".py", ".c", ".h", ".cpp", ".go", ".java", ".js", ".rs", ".rst", ".ts", ".html")
_BACKUP_SUFFIX = r"(?:[._-](?:bak|backup|old|orig|save|txt)|~)*"
_STAGE_SUFFIX = r"(?:\.(?:local|dev|development|test|staging|prod|production))*"
_TEMPLATE = re.compile(r"(?:^|[._-])(?:examples?|samples?|template|tmpl|tpl|dist|schema)(?:[._-]|$)", re.IGNORECASE)
_ENV_FILE = re.compile(
    rf"\.(?:env(?:rc|[._-].+)?|flaskenv|dev\.vars(?:\..+)?)|.*\.env{_STAGE_SUFFIX}{_BACKUP_SUFFIX}", re.IGNORECASE
)
_KEY_FILE = re.compile(
    r"(?:id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)?|ssh_host_\w+_key|secring\.gpg"
    rf"|.*\.(?:key|p12|pfx|pkcs12|p8|pk8|ppk|jks|keystore)){_BACKUP_SUFFIX}",
    re.IGNORECASE,
)
_CREDENTIAL_FILE = re.compile(
    r"(?:[._]netrc|\.(?:npmrc|pypirc|git-credentials|gitcookies|pgpass|my\.cnf|mylogin\.cnf|htpasswd|htdigest|authinfo"
    r"|dockercfg|dockerconfigjson|s3cfg|boto|passwd-s3fs|vault-token|vault[_-]pass(?:word)?|terraformrc|databrickscfg"
    r"|secrets|credentials(?:\.json)?)"
    r"|pgpass\.conf|rclone\.conf|(?:aws[_-])?credentials(?:\.(?:json|toml|ya?ml|ini|db|csv|tfrc\.json))?"
    r"|application_default_credentials\.json|\.?secrets\.toml|(?:.*_)?accesskeys\.csv|rootkey\.csv"
    r"|client_secrets?(?:_.*)?\.json|access_?tokens\.(?:json|db)|msal_token_cache\.json"
    rf"|(?:.*\.)?kubeconfig(?:\.ya?ml)?|.*\.(?:tfstate|keytab|kdbx|publishsettings)){_BACKUP_SUFFIX}",
    re.IGNORECASE,
)


def classify_file_name(name: str) -> str:
    """Return the kind of credential file that `name` denotes, as a reason to show, or "" for any other file."""
    if name.endswith(_COMMON_SUFFIXES) and not name.startswith("."):  # A fast path: grep calls this for every file.
        return ""
    if _ENV_FILE.fullmatch(name) and not _TEMPLATE.search(name):
        return "a .env file, which may hold secrets"
    if _KEY_FILE.fullmatch(name):
        return "named as a private key"
    if _CREDENTIAL_FILE.fullmatch(name) and not _TEMPLATE.search(name):
        return "named as a credential file"
    return ""
