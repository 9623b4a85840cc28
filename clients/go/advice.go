package ctxcert

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	pb "ctxcert.invalid/client/ctxcertpb"
)

// State says what may be concluded. Later releases may add states; none of them will carry tokens.
type State string

// The states, as docs/reference/certificate-service.md explains them.
const (
	Certified     State = "certified"
	Provisional   State = "provisional"
	Failed        State = "failed"
	Inconclusive  State = "inconclusive"
	NeverMeasured State = "never_measured"
	Stale         State = "stale"
	Expired       State = "expired"
	Revoked       State = "revoked"
	Ambiguous     State = "ambiguous"
	Unavailable   State = "unavailable"
	Untrusted     State = "untrusted"
	Outdated      State = "outdated"
)

// Advice is the answer to a Question. Its figures come from the signed record, never from beside it.
type Advice struct {
	// Tokens is the context that may be advertised, within Scope. It is 0 unless State is Certified.
	Tokens int
	State  State
	// Reason is for a log or a person.
	Reason string
	// Warm is what to expect when the stable context is cached.
	Warm Expected
	// Cold is what to expect on every turn of a chain that has no stable prefix.
	Cold Expected
	// Record is verified. It is nil unless State is Certified.
	Record *pb.Record
	// Answer is as the server sent it, and not verified. It is nil when State is Unavailable.
	Answer *pb.Answer
	// Scope has the conditions under which Tokens holds. It is verified, and nil unless State is Certified.
	Scope *pb.Scope
	// Age is the time since the aggregator stated that the record is current. It is verified, and nil if not known.
	Age *time.Duration
}

// Expected holds the 95th percentiles of the turns that were measured with the certified context full.
// A duration of 0 was not measured.
type Expected struct {
	FirstOutput time.Duration
	PerToken    time.Duration
	Turn        time.Duration
	Turns       int
}

// advise also raises seen by what the answer shows.
func advise(answer *pb.Answer, query *pb.Query, keys keyring, seen floors, now time.Time, maxAge time.Duration) Advice {
	certified := answer.State == pb.State_STATE_CERTIFIED
	refusal := Advice{State: stateOf(answer), Reason: answer.Reason, Answer: answer}
	if !certified && answer.Envelope == nil {
		return refusal
	}
	keys = keys.withEndorsed(answer.Endorsements)
	record, err := keys.openRecord(answer.Envelope)
	if err == nil && isInForce(answer) {
		err = checkUsers(record, query)
	}
	if err == nil && certified {
		err = check(record, answer, query, seen)
	}
	var statement *pb.Statement
	if err == nil && certified {
		statement, err = checkedStatement(record, answer, keys)
	}
	if err != nil {
		return Advice{State: Untrusted, Reason: fmt.Sprintf("The record is refused: %s.", err), Answer: answer}
	}
	floor := uint64(record.Sequence)
	if hasEnded(answer) {
		floor++
	}
	cell, question := subjects(record, query)
	seen[cell] = max(seen[cell], floor)
	if certified || answer.Current {
		seen[question] = max(seen[question], floor)
	}
	if !certified {
		return refusal
	}
	if expires := record.ExpiresAt.AsTime(); !now.Before(expires) {
		reason := fmt.Sprintf("Certificate %d expired at %s.", record.Sequence, expires.Format("2006-01-02 15:04 UTC"))
		return Advice{State: Expired, Reason: reason, Answer: answer}
	}
	age := ageOf(statement, now)
	if maxAge > 0 {
		if reason := whyOutdated(record.Sequence, statement, maxAge, now); reason != "" {
			return Advice{State: Outdated, Reason: reason, Answer: answer, Age: age}
		}
	}
	tier := certifiedTier(record)
	return Advice{
		Tokens: int(record.CertifiedContext),
		State:  Certified,
		Reason: summaryOf(record),
		Warm:   expected(tier.Warm),
		Cold:   expected(tier.Cold),
		Record: record,
		Answer: answer,
		Scope:  scopeOf(record),
		Age:    age,
	}
}

// checkUsers refuses a record for fewer users than were asked about. An older server ignores that number.
func checkUsers(record *pb.Record, query *pb.Query) error {
	if users := max(1, scopeOf(record).Users); users < query.Users {
		return fmt.Errorf("it is for %s, not %d; the server may need an upgrade", usersInWords(users), query.Users)
	}
	return nil
}

func check(record *pb.Record, answer *pb.Answer, query *pb.Query, seen floors) error {
	if other := unmet(record, query); len(other) > 0 {
		return fmt.Errorf("it is about another %s", strings.Join(other, ", "))
	}
	if hasEnded(answer) || certifiedTier(record) == nil {
		return errors.New("it is offered as certified, and is not")
	}
	if cell, question := subjects(record, query); uint64(record.Sequence) < max(seen[cell], seen[question]) {
		return fmt.Errorf("certificate %d is a replay; this client has seen it end, or seen a newer one", record.Sequence)
	}
	return nil
}

func stateOf(answer *pb.Answer) State {
	name, known := pb.State_name[int32(answer.State)]
	if !known {
		return "unspecified"
	}
	return State(strings.ToLower(strings.TrimPrefix(name, "STATE_")))
}

// isInForce says whether the answer rests on a valid record, whatever its verdict.
func isInForce(answer *pb.Answer) bool {
	return slices.Contains([]State{Certified, Provisional, Failed, Inconclusive}, stateOf(answer))
}

func hasEnded(answer *pb.Answer) bool {
	final := []pb.Status{pb.Status_STATUS_STALE, pb.Status_STATUS_REVOKED, pb.Status_STATUS_SUPERSEDED}
	return slices.Contains(final, answer.Status)
}

func certifiedTier(record *pb.Record) *pb.TierResult {
	for _, tier := range record.Tiers {
		if tier.Tokens > 0 && tier.Tokens == record.CertifiedContext {
			return tier
		}
	}
	return nil
}

// subjects names the two things whose sequence numbers never fall. The second catches an old record of another
// cell, such as from before an upgrade. The Python client makes the same names.
func subjects(record *pb.Record, query *pb.Query) (cell, question string) {
	wanted, asked := wantedFacts(query), []string{query.Node, record.LatencyTier}
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		asked = append(asked, name+"="+wanted[name])
	}
	sum := sha256.Sum256([]byte(strings.Join(asked, "\x00")))
	cell = fmt.Sprintf("cell/%s/%s/%s", record.Node, record.GetCell().GetId(), record.LatencyTier)
	return cell, fmt.Sprintf("question/%x", sum[:16])
}

func expected(turns *pb.Latency) Expected {
	p95 := func(spread *pb.Percentiles) time.Duration {
		return time.Duration(spread.GetP95() * float64(time.Millisecond))
	}
	return Expected{
		FirstOutput: p95(turns.GetFirstOutputMs()),
		PerToken:    p95(turns.GetDecodeMsPerToken()),
		Turn:        p95(turns.GetTurnMs()),
		Turns:       int(turns.GetTurnMs().GetCount()),
	}
}
