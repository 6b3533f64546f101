import ssl

import pytest
import trustme


class Authority:
    """A CA, and the files that it has issued."""

    def __init__(self, directory):
        self.ca, self.directory = trustme.CA(), directory
        self.ca_file, self.cert_file, self.key_file = (
            directory / name for name in ("ca.pem", "cert.pem", "key.pem")
        )
        self.ca.cert_pem.write_to_path(self.ca_file)

    def issue_server(self, host, **details):
        issued = self.ca.issue_cert(host, **details)
        issued.cert_chain_pems[0].write_to_path(self.cert_file)
        issued.private_key_pem.write_to_path(self.key_file)

    def client(self, name=None, issuer=None):
        context = ssl.create_default_context(cafile=self.ca_file)
        if name:
            issued = (issuer or self.ca).issue_cert("client.example", common_name=name)
            issued.configure_cert(context)
        return context


@pytest.fixture
def authority(tmp_path):
    authority = Authority(tmp_path)
    authority.issue_server("127.0.0.1")
    return authority
