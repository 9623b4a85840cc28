package ctxcert

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"

	pb "ctxcert.invalid/client/ctxcertpb"
)

const (
	lookEvery    = 10 * time.Minute
	whoAmIMethod = "/ctxcert.v1.IdentityService/WhoAmI"
	renewMethod  = "/ctxcert.v1.IdentityService/Renew"
)

// A renewer says when to look at the identity: on the first call, and then every ten minutes.
type renewer struct {
	lock     sync.Mutex
	nextLook time.Time
}

func (r *renewer) takeTurn() bool {
	r.lock.Lock()
	defer r.lock.Unlock()
	if time.Now().Before(r.nextLook) {
		return false
	}
	r.nextLook = time.Now().Add(lookEvery)
	return true
}

// renewIfNeeded renews the identity at half its life, or when the fleet's CA is being replaced.
// It takes at most half of the time that is left. A failure is logged, and costs no answer.
func (c *Client) renewIfNeeded(ctx context.Context, address string) {
	if !c.renewer.takeTurn() {
		return
	}
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithTimeout(ctx, time.Until(deadline)/2)
	defer cancel()
	if err := c.keepCurrent(ctx, address); err != nil {
		slog.Warn("ctxcert: the identity could not be kept current", "folder", c.config.Identity, "error", err)
	}
}

func (c *Client) keepCurrent(ctx context.Context, address string) error {
	seenAs := &pb.WhoAmIResponse{}
	if err := c.callIdentityService(ctx, address, whoAmIMethod, &pb.WhoAmIRequest{}, seenAs); err != nil {
		return err
	}
	needed, err := needsRenewal(c.config.Identity, seenAs)
	if err != nil || !needed {
		return err
	}
	if err := c.renew(ctx, address); err != nil {
		return err
	}
	// A rotation waits until the new identity has been shown.
	return c.callIdentityService(ctx, address, whoAmIMethod, &pb.WhoAmIRequest{}, seenAs)
}

// needsRenewal goes by the aggregator's clock and its CAs. Release 0.2.0 names no CAs.
func needsRenewal(folder string, seenAs *pb.WhoAmIResponse) (bool, error) {
	cas, err := os.ReadFile(filepath.Join(folder, "ca.pem"))
	if err != nil {
		return false, err
	}
	path := filepath.Join(folder, "identity.pem")
	pair, err := tls.LoadX509KeyPair(path, path)
	if err != nil {
		return false, err
	}
	certificate, err := x509.ParseCertificate(pair.Certificate[0])
	if err != nil {
		return false, err
	}
	halfLife := certificate.NotBefore.Add(certificate.NotAfter.Sub(certificate.NotBefore) / 2)
	isDue := !seenAs.SentAt.AsTime().Before(halfLife)
	hasOtherCAs := seenAs.TrustedCas != "" && seenAs.TrustedCas != string(cas)
	return seenAs.CaIsRetiring || hasOtherCAs || isDue, nil
}

func (c *Client) renew(ctx context.Context, address string) error {
	folder := c.config.Identity
	// This is checked first, or the aggregator would note a renewal that nobody has.
	if err := checkWritable(folder); err != nil {
		return err
	}
	keyPEM, signingRequest, err := newKey()
	if err != nil {
		return err
	}
	grant := &pb.Grant{}
	request := &pb.RenewRequest{SigningRequest: signingRequest, SavesCas: true}
	if err := c.callIdentityService(ctx, address, renewMethod, request, grant); err != nil {
		return err
	}
	// The CAs are saved first, so whoever shows an identity from a new CA is known to trust that CA.
	if grant.TrustedCas != "" {
		if err := writeDurably(filepath.Join(folder, "ca.pem"), grant.TrustedCas); err != nil {
			return err
		}
	}
	return writeDurably(filepath.Join(folder, "identity.pem"), keyPEM+grant.Certificate)
}

// newKey returns a private key and a signing request for it, both as PEM.
func newKey() (keyPEM, signingRequest string, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", "", err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return "", "", err
	}
	requestDER, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return "", "", err
	}
	keyPEM = string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))
	signingRequest = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: requestDER}))
	return keyPEM, signingRequest, nil
}

// callIdentityService calls with the identity that is in the folder now.
func (c *Client) callIdentityService(ctx context.Context, address, method string, request, reply any) error {
	_, identity, err := c.identity()
	if err != nil {
		return err
	}
	dial := func(ctx context.Context, _ string) (net.Conn, error) {
		return (&net.Dialer{}).DialContext(ctx, "tcp", address)
	}
	connection, err := grpc.NewClient("passthrough:///"+serverName, grpc.WithContextDialer(dial), grpc.WithTransportCredentials(identity))
	if err != nil {
		return err
	}
	defer connection.Close()
	return connection.Invoke(ctx, method, request, reply)
}

func checkWritable(folder string) error {
	trial, err := os.CreateTemp(folder, ".partial-")
	if err != nil {
		return err
	}
	return errors.Join(trial.Close(), os.Remove(trial.Name()))
}

// writeDurably writes a private file so that, after any crash, it holds either the old text or all of the new.
func writeDurably(path, text string) error {
	partial, err := os.CreateTemp(filepath.Dir(path), ".partial-")
	if err != nil {
		return err
	}
	defer os.Remove(partial.Name())
	_, err = partial.WriteString(text)
	if err := errors.Join(err, partial.Sync(), partial.Close()); err != nil {
		return err
	}
	if err := os.Rename(partial.Name(), path); err != nil {
		return err
	}
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
