"""Downloads that are refused or interrupted."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Signature

_download_failed = partial(Signature, Kind.DOWNLOAD_FAILED)

ROWS = (
    _download_failed(
        """
        CERTIFICATE_VERIFY_FAILED
        certificate verify failed
        SSLCertVerificationError
        PKIX path building failed
        x509: certificate
        invalid peer certificate
        """,
        message="The server's TLS certificate could not be verified.",
        hint="If the certificate of {host} has expired, update certifi and ca-certificates and check the "
        "clock; if it still has, fetch the file elsewhere. If its issuer is unknown, put your proxy's CA in "
        "SSL_CERT_FILE and REQUESTS_CA_BUNDLE.",
        source="OpenSSL, the JVM, Go, rustls",
    ),
    _download_failed(
        """
        trying to access a gated repo
        Cannot access gated repo
        is a gated repository
        GatedRepoError
        Token is required * no token found
        is restricted * You must
        """,
        message="The model is gated, and the request has no token that may read it.",
        hint="Accept the terms of {repository} on the hub, and set HF_TOKEN to a token of that account that "
        "may read gated repositories.",
        source="huggingface_hub, transformers",
    ),
    _download_failed(
        """
        Unable to locate credentials
        Miss environment variables AWS_ACCESS_KEY_ID
        An error occurred (AccessDenied)
        An error occurred (403)
        """,
        message="The storage service has no credentials that may read the model.",
        hint="Give the process a role, or AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_DEFAULT_REGION, "
        "that may list and read the bucket.",
        source="botocore, TorchServe",
    ),
    _download_failed(
        """
        HTTP Error 429
        Too Many Requests for url
        HTTP Error 403: rate limit exceeded
        """,
        message="The server limits how often it may be asked.",
        hint="Put the files in the archive, or sign in to {host}: HF_TOKEN for the hub, and GITHUB_TOKEN or "
        "`skip_validation=True` for torch.hub.",
        source="urllib, huggingface_hub",
        retryable=True,
    ),
    _download_failed(
        """
        HTTP Error 404
        HTTP Error 401
        HTTP Error 410
        """,
        message="The server refused the URL, or no longer has the file.",
        hint="Check the URL, or upgrade the package that holds it. Or put the file in the archive.",
        source="urllib",
    ),
    _download_failed(
        """
        RepositoryNotFoundError
        RevisionNotFoundError
        Repository Not Found for url
        is not a local folder and is not a valid model identifier
        is not a valid git identifier
        401 Client Error
        403 Client Error
        is not a local folder or a valid repository name
        """,
        message="The hub refused the request, or has no such model.",
        hint="Check the name and revision of {repository}; a local path must exist. If it is private or "
        "gated, set HF_TOKEN and accept its terms on the hub. If it is public, remove an expired token.",
        source="huggingface_hub, transformers",
    ),
    _download_failed(
        """
        LocalEntryNotFoundError
        OfflineModeIsEnabled
        cannot find the requested files in the
        Cannot find an appropriate cached snapshot
        We couldn't connect to
        specific connection error when trying to load
        Consistency check failed: file should be of size
        CAS service error
        An error occurred while downloading using hf_transfer
        Connection error, and we cannot find
        NoSuchBucket
        Max retries exceeded with url
        urlopen error
        HTTP Error 403
        HTTP Error 500
        HTTP Error 502
        HTTP Error 503
        HTTP Error 504
        Server Error * for url
        HTTPSConnectionPool * timed out
        IncompleteRead
        ContentTooShortError
        Distant resource does not have
        served by a Hugging Face Hub endpoint
        The cached snapshot for * is incomplete
        Force download failed
        Failed to download archive from
        """,
        message="A download failed.",
        hint="Check that {host} can be reached (the proxy, HF_ENDPOINT, HF_HUB_OFFLINE), or download the "
        "files beforehand and load them by their path.",
        source="huggingface_hub, transformers, torch, urllib, requests, httpx, TorchServe",
        retryable=True,
    ),
)
